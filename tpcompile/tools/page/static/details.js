// The panel of one node: what it is, why it is there, where it came from and what it became.

/** A link to `node`, in the view that `where` names or else in this one. */
function nodeRow(node, where = {}) {
  const attributes = {
    class: classes("row", node.collective && "collective"),
    style: { "--tint": colourOf(node.tint) },
    "data-name": node.name,
    onclick: () => show({ ...where, selected: node.name, tab: "node" }),
  };
  const place = [where.phase, node.module, node.name].filter(Boolean).join(" · ");
  return html("button", attributes, bold(node.label), html("span", {}, noteOf(node)), small(place));
}

function definitionList(entries) {
  const known = Object.entries(entries).filter(([, value]) => value);
  const row = ([name, value]) => [html("dt", {}, name), html("dd", {}, value)];
  return html("dl", {}, known.map(row));
}

function originOf(node) {
  const { graph } = state;
  const link = (step) =>
    html("button", { class: "link", onclick: () => show({ step, tab: "changes" }) }, graph.steps[step].name);
  if (!node.addedBy) return "Traced from the model.";
  if (graph.steps[node.addedBy].name !== "localize") return ["Added by ", link(node.addedBy), "."];
  const planner = stepNamed(graph, "reshard");
  if (node.collective && planner >= 0) return ["Planned by ", link(planner), "."];
  return ["This rank's part of an op or a move, written by ", link(node.addedBy), "."];
}

function causeSection(node) {
  const start = node.isView && node.operands[0]?.collective ? node.operands[0] : node;
  const causes = paged(causesOf(start), (cause) => html("p", { class: "cause" }, cause), 3);
  const service = node.kernel && !node.isKernel && ` It serves the kernel ${node.kernel}.`;
  return section("Cause", causes, hint([originOf(node), service]));
}

function sourceSection({ source: { place, listing } }) {
  if (place === "unknown") return null;
  const code = listing && drawListing(listing, Number(place.split(":").at(-1)));
  return section(["Source", placeLabel(place)], code ?? hint("Its file could not be read."));
}

async function kernelSection(node) {
  const { graph, phase } = state;
  if (node.isKernel) return section("Triton kernel", foldedListings(graph.triton[node.op]));
  if (!(phase in graph.generated) || ["placeholder", "output"].includes(node.op)) return null;
  if (!isPartitioned()) return section("Inductor's code", hint("Choose a later pass to see it."));
  const [listings, numbers] = await unpack(graph, graph.generated[phase]);
  const found = listings[numbers[node.name]];
  const none = hint("Inductor names this node in no kernel: it needs no code, or was rewritten first.");
  return section("Inductor's code", found ? foldedListings([found]) : none);
}

/** The operand `name` may be computed in the other phase. */
function operandRow(name) {
  if (scene.view.byName.has(name)) return nodeRow(scene.view.byName.get(name));
  const phase = PHASES.find((other) => other !== state.phase);
  const onclick = () => show({ phase, selected: name });
  return html("button", { class: "row", onclick }, bold(name), html("span", {}, `in ${phase}`));
}

async function nodePanel({ selected: node }) {
  if (!node && state.selected) return hint(`This pass has no node ${state.selected}.`);
  if (!node) return hint("Click a node to see its source line, its cause and its kernel.");
  const { collective, layout } = node;
  const fullShape = layout && !node.type.endsWith(layout.fullShape) && layout.fullShape;
  const earlier = Object.entries(node.was ?? {}).map(([field, value]) => [field, value || "none"]);
  return [
    html("h2", {}, node.label, node.change && chip(node.change, node.change)),
    definitionList({
      collective:
        collective && [noteOf(node), collective.transport?.replace("_", " ")].filter(Boolean).join(" · "),
      module: node.module,
      type: node.type && [node.type, fullShape && ` of ${fullShape}`],
      layout:
        layout && html("span", { class: "chip layout", style: { "--tint": layout.colour } }, layout.text),
    }),
    causeSection(node),
    earlier.length > 0 && section("Before this pass", definitionList(Object.fromEntries(earlier))),
    sourceSection(node),
    await kernelSection(node),
    section("Op", html("p", { class: "call" }, `${node.name} = ${node.op}(${node.args})`)),
    node.inputs.length > 0 && section("Reads", paged(node.inputs, operandRow, 8)),
    node.users.length > 0 && section("Read by", paged(node.users, nodeRow, 8)),
  ];
}
