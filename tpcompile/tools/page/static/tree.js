// Folds a view into nested groups: by module, and where a module is crowded, by source line and by order.

const CROWDED = 12; // with more ops than this, a module is folded by source line
const LARGE_COMPONENT = 6; // this many connected ops beside submodules get a box
const MAX_CHILDREN = 100; // children of one group, which bounds the time that one layout takes
const LONG_SERIES = 4; // from this many numbered siblings on, such as layers, all but the first fold

const isGroup = (item) => "children" in item;
const newGroup = (id, label, children = []) => ({ id, label, children });

function buildTree(view, isShown) {
  const root = newGroup("", "");
  const modules = new Map([["", root]]);
  const groupOf = (path) => {
    if (!modules.has(path)) {
      modules.set(path, newGroup(path, path.split(".").at(-1)));
      groupOf(parentOf(path)).children.push(modules.get(path));
    }
    return modules.get(path);
  };
  const shown = view.nodes.filter(isShown);
  for (const node of view.nodes) node.parent = undefined;
  for (const node of shown) {
    node.parent = groupOf(node.module);
    node.parent.children.push(node);
    node.reads = node.operands.map(shownOrigin).filter(Boolean);
  }
  refine(root);
  connect(shown);
  return root;
}

/** An input stands where it is first read, and not at the top of the graph. */
const placeOf = (item) => item.home?.place ?? item.place;

function refine(group) {
  const modules = group.children.filter(isGroup);
  for (const child of modules) {
    if (/^\d+$/.test(child.label))
      Object.assign(child, { number: Number(child.label), label: numbered(child) });
    refine(child);
  }
  const series = modules.filter((child) => "number" in child);
  const others = modules.filter((child) => !("number" in child));
  const ops = group.children.filter((child) => !isGroup(child));
  const isInLayer = /(^|\.)\d+(\.|$)/.test(group.id);
  const foldOps = modules.length && !isInLayer ? foldComponents : foldLines;
  adopt(group, [...foldSeries(group, series), ...others, ...foldOps(group, ops)]);
}

const numbered = (group) => group.id.split(".").slice(-2).join(".");

/** The first layer stands for the rest, which go into one box. */
function foldSeries(group, series) {
  if (series.length < LONG_SERIES) return series;
  const [first, ...rest] = series.toSorted((a, b) => a.number - b.number);
  return [first, adopt(newGroup(`${group.id}\nrest`, `${rest[0].label} … ${rest.at(-1).number}`), rest)];
}

/** Around the layers, each large connected set of a module's own ops, such as a mask or a loss, is a box. */
function foldComponents(group, ops) {
  const neighbours = new Map(ops.map((node) => [node, []]));
  for (const node of ops.filter((node) => node.op !== "output")) {
    for (const other of node.reads.filter((other) => neighbours.has(other))) {
      neighbours.get(node).push(other);
      neighbours.get(other).push(node);
    }
  }
  const [left, boxes, loose] = [new Set(ops), [], []];
  for (const first of left) {
    const members = new Set([first]);
    for (const node of members)
      if (left.delete(node)) for (const other of neighbours.get(node)) members.add(other);
    if (members.size < LARGE_COMPONENT || isInterleaved(members)) {
      for (const node of members) loose.push(node);
      continue;
    }
    const files = Map.groupBy(members, (node) => shortPlace(node.source.place).replace(/:\d+$/, ""));
    const [[file]] = [...files].sort((a, b) => b[1].length - a[1].length);
    const namesakes = boxes.filter((box) => box.label === file).length;
    const box = newGroup(`${group.id}\n${file} ${namesakes}`, file);
    boxes.push(adopt(box, foldLines(box, [...members])));
  }
  return [...boxes, ...foldLines(group, loose)];
}

/** Whether other modules run between these ops, as between the additions of a residual stream. */
function isInterleaved(members) {
  const outside = (nodes) =>
    nodes.filter((node) => !members.has(node) && !["placeholder", "output"].includes(node.op));
  const readers = outside([...members].filter((node) => node.op !== "placeholder").flatMap(shownUsers));
  const operands = outside([...members].flatMap((node) => node.reads));
  const lastRead = operands.reduce((last, node) => Math.max(last, node.place), -1);
  return readers.some((node) => node.place <= lastRead);
}

function foldLines(group, ops) {
  if (ops.length <= CROWDED) return ops;
  const lineOf = (node) => (node.op === "output" ? node : (node.home ?? node).source);
  return [...Map.groupBy(ops, lineOf)].flatMap(([{ place }, nodes]) => {
    if (nodes.length <= 3 || nodes.length === ops.length) return nodes;
    const label = place === "unknown" ? "no source line" : shortPlace(place);
    return adopt(newGroup(`${group.id}\n${place}`, label), nodes);
  });
}

function adopt(group, children) {
  children.sort((a, b) => placeOf(a) - placeOf(b) || a.place - b.place);
  if (children.length > MAX_CHILDREN) {
    const parts = Math.min(MAX_CHILDREN, Math.ceil(children.length / (MAX_CHILDREN / 2)));
    const size = Math.ceil(children.length / parts);
    children = Array.from({ length: Math.ceil(children.length / size) }, (_, i) =>
      adopt(newGroup(`${group.id}\npart ${i}`, `part ${i + 1}`), children.slice(i * size, (i + 1) * size)),
    );
  }
  for (const child of children) child.parent = group;
  const nodes = children.flatMap((child) => child.nodes ?? child);
  // The middle, since a schedule may run a few of a module's ops long before or after the rest.
  const place = nodes.map(placeOf).sort((a, b) => a - b)[nodes.length >> 1];
  return Object.assign(group, { children, nodes, place, edges: new Map() });
}

/** From the root down to `item`. */
const lineage = (item) => (item ? [...lineage(item.parent), item] : []);

/** The groups to open at first: down to the first layer, or else to where the graph branches. */
function initiallyOpen(root) {
  const firstLayer = (group) => {
    const modules = group.children.filter(isGroup);
    const layers = modules.filter((child) => "number" in child).sort((a, b) => a.number - b.number);
    const largest = modules.sort((a, b) => b.nodes.length - a.nodes.length)[0];
    if (!largest || 3 * largest.nodes.length < group.nodes.length) return layers[0] ?? group;
    return layers[0] ?? firstLayer(largest);
  };
  return lineage(firstLayer(root)).map((group) => group.id);
}
