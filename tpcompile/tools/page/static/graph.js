// Draws the laid-out groups, boxes and edges, and the legend.

const NO_LAYOUT = "#b9c1cd";
const colourOf = (tint) => tint?.colour ?? NO_LAYOUT;
const pixels = (sizes) => Object.fromEntries(Object.entries(sizes).map(([name, x]) => [name, `${x}px`]));

function boxLabel(node) {
  if (node.op !== "placeholder") return node.label;
  const [parts, around] = [node.label, node.module].map((path) => path.split("."));
  const fork = parts.findIndex((part, depth) => part !== around[depth]);
  return parts.slice(fork - (fork > 0 && /^\d+$/.test(parts[fork]))).join(".");
}

function noteOf(node) {
  if (node.collective) {
    const { axis, bytes: size } = node.collective;
    return [axis ? `over ${axis}` : node.type, size && bytes(size)].filter(Boolean).join(" · ");
  }
  if (node.isKernel) return "Triton kernel";
  if (node.op === "output") return plural(node.inputs.length, "value");
  const shape = node.type.replace(/^\w+/, "");
  const layout = node.layout?.kind !== "replicated" && node.layout?.text;
  return [shape, layout].filter(Boolean).join(" ") || node.name;
}

function groupChips(group) {
  const count = (test) => group.nodes.filter(test).length;
  const collectives = group.nodes.filter((node) => node.collective);
  const kinds = Map.groupBy(collectives, (node) => node.collective.kind);
  const byKind = [...kinds].map(([kind, { length }]) => (length > 1 ? `${length} × ${kind}` : kind));
  const texts = kinds.size > 2 ? [plural(collectives.length, "collective")] : byKind;
  const [kernels, changed] = [count((node) => node.isKernel), count((node) => node.change)];
  return [
    ["plain", plural(group.nodes.length, "op")],
    ...texts.map((text) => ["collective", text]),
    kernels && ["kernel", plural(kernels, "kernel")],
    changed && state.tab === "changes" && ["changed", `${changed} touched`],
  ].filter(Boolean);
}

function drawNode(node, style) {
  const isInput = node.op === "placeholder";
  const kind = (node.collective && "collective") || (node.isKernel && "kernel") || (isInput && "input");
  const attributes = {
    class: classes("node", kind, !node.tint && "bare", state.tab === "changes" && node.change),
    title: `${node.name}${node.type && ": "}${node.type}\n${node.layout?.text ?? ""}`.trim(),
    "data-name": node.name,
    "data-sign": CHANGES[node.change],
    style: { ...style, "--tint": colourOf(node.tint) },
    onclick: () => show({ selected: node.name, tab: "node" }),
  };
  return html("button", attributes, bold(boxLabel(node)), kind !== "input" && small(noteOf(node)));
}

/** As `[family, nodes]`, for each family of layouts. */
function byFamily(nodes) {
  const tinted = nodes.filter((node) => node.tint);
  const families = [...Map.groupBy(tinted, (node) => node.tint.family)];
  return families.sort(([a], [b]) => a.length - b.length || a.localeCompare(b));
}

/** A closed group's chips, and a bar with the share of each family of layouts among its ops. */
function summaryOf(group) {
  const chips = groupChips(group).map((each) => chip(...each));
  const part = ([, nodes]) => html("i", { style: { background: nodes[0].tint.colour, flex: nodes.length } });
  return [styled("chips", chips), styled("mixture", byFamily(group.nodes).map(part))];
}

function drawGroup({ item: group, inside }, style) {
  const onclick = () => {
    state.open[inside ? "delete" : "add"](group.id);
    show({}, { keep: group.id });
  };
  const button = { class: "header", "aria-expanded": String(Boolean(inside)), title: group.id, onclick };
  const header = html("button", button, bold(group.label), !inside && summaryOf(group));
  const attributes = { class: classes("group", inside ? "open" : "closed"), "data-group": group.id, style };
  return html("div", attributes, header, inside && drawContent(inside));
}

function drawEdge({ from, to, tint, points }) {
  const steps = points.slice(1).map((point, i) => {
    const middle = (points[i].y + point.y) / 2;
    return `C${points[i].x},${middle} ${point.x},${middle} ${point.x},${point.y}`;
  });
  const end = points.at(-1);
  const back = end.y > points[0].y ? -5 : 5;
  const head = to === "out" ? "" : `m-3,${back}l3,${-back}l3,${back}`;
  const d = `M${points[0].x},${points[0].y}${steps.join("")}${head}`;
  const path = svg("path", { d, stroke: colourOf(tint) });
  drawn.edges.push({ from, to, path });
  return path;
}

function drawContent({ content, boxes, edges }) {
  const elements = boxes.map((box) => {
    const { item, width, height } = box;
    const style = pixels({ left: box.x - width / 2, top: box.y - height / 2, width, height });
    if (typeof item === "string") return html("i", { class: "port", style });
    drawn.boxes.set(item, isGroup(item) ? drawGroup(box, style) : drawNode(item, style));
    return drawn.boxes.get(item);
  });
  const lines = svg("svg", content, edges.map(drawEdge));
  return html("div", { class: "content", style: pixels(content) }, lines, elements);
}

let drawn = { boxes: new Map(), edges: [] };

function drawGraph(tree) {
  drawn = { boxes: new Map(), edges: [] };
  fill("canvas", drawContent(layOut(tree)));
}

/** The box that shows `node`: its own, or that of the closed group that holds it. */
const boxOf = (node) => drawn.boxes.get(lineage(node).findLast((item) => drawn.boxes.has(item)));

const groupBox = (id) => [...drawn.boxes].find(([item]) => item.id === id)?.[1];
const nodeBox = (name) => [...drawn.boxes].find(([item]) => item.name === name)?.[1];

function highlight(selected, matches) {
  const marks = {
    selected: selected ? [selected] : [],
    neighbour: selected ? [...selected.reads, ...shownUsers(selected)] : [],
    match: matches.filter(({ phase }) => phase === state.phase).map(({ node }) => node),
  };
  for (const [mark, nodes] of Object.entries(marks)) {
    const marked = new Set(nodes.filter((node) => node?.parent).map(boxOf));
    for (const box of drawn.boxes.values()) box.classList.toggle(mark, marked.has(box));
  }
  for (const { from, to, path } of drawn.edges)
    path.classList.toggle("selected", from === selected || to === selected);
}

function drawLegend(nodes) {
  const entry = (kind, colour, text) =>
    html("span", {}, html("i", { class: kind, style: { "--tint": colour } }), text);
  const families = byFamily(nodes);
  const isPlain = (node) => !node.tint && !node.collective && node.op !== "output";
  fill(
    "legend",
    families.map(([family, [node]]) => entry("", node.tint.colour, family)),
    nodes.some(isPlain) &&
      entry("bare", NO_LAYOUT, families.length ? "no layout of its own" : "no layouts in this pass"),
    nodes.some((node) => node.collective) && entry("collective", "", "collective"),
    nodes.some((node) => node.isKernel) && entry("kernel bare", NO_LAYOUT, "Triton kernel"),
  );
}
