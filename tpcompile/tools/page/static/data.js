// Reads what `write_page` wrote. A view is one phase of the graph after one pass.

const DOCUMENT = JSON.parse(byId("data").textContent);
const PHASES = ["forward", "backward"];
const CHANGES = { added: "+", removed: "−", changed: "~", moved: "↕" };
const PALETTES = {
  replicated: ["#75849b"],
  split: ["#2f7de1", "#12a594", "#5aa832", "#00a2c7", "#5753c6", "#7c8a1e"],
  partial: ["#f0a018", "#e8681c", "#b8892f", "#a35829"],
};

async function unpack(graph, number) {
  const text = atob(graph.packs[number]);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  return new Response(new Response(packed).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

/** Gives each layout the colour of its family. */
function colourLayouts(graph) {
  for (const [kind, layouts] of Map.groupBy(graph.layouts.filter(Boolean), (layout) => layout.kind)) {
    [...Map.groupBy(layouts, (layout) => layout.family).values()].forEach((family, number) => {
      for (const layout of family) layout.colour = PALETTES[kind][number % PALETTES[kind].length];
    });
  }
}

function nodeOf(graph, row, place) {
  const [name, op, inputs, args, type, layout, module, source, isView, addedBy, optional] = row;
  const node = { name, inputs, args, type, addedBy, place, isView: Boolean(isView), users: [], ...optional };
  node.op = graph.ops[op];
  node.layout = graph.layouts[layout];
  node.module = graph.modules[module];
  node.source = graph.sources[source];
  node.number = optional.collective;
  node.collective = graph.report.collectives[optional.collective] ?? node.moves?.find((move) => move.axis);
  if (node.op.startsWith("_c10d_functional.") && !isView) node.collective ??= { kind: node.op.split(".")[1] };
  node.isKernel = node.op in graph.triton;
  node.label = labelOf(graph, node);
  return node;
}

function labelOf(graph, node) {
  if (node.op === "placeholder") return graph.inputs[node.name] ?? node.name;
  if (node.isKernel && node.kernel) return node.kernel;
  return node.collective?.kind ?? node.moves?.[0].kind ?? node.op.split(".")[1] ?? node.op;
}

const isSize = (node) => node.type === "SymInt";

function linkNodes(view) {
  for (const node of view.nodes) {
    node.operands = node.inputs.map((name) => view.byName.get(name));
    for (const operand of node.operands) operand?.users.push(node);
    const [base] = node.operands;
    node.tint = node.layout ?? (node.isView && !isSize(node) && !base?.collective ? base?.tint : undefined);
  }
  for (const node of view.nodes.toReversed()) {
    // An op that has no layout itself takes the colour of a view or a getitem of its result.
    const named = node.users.find((user) => user.isView && user.tint && user.operands[0] === node);
    if (node.kernel || node.collective || !node.type) node.tint ??= named?.tint;
    if (node.isKernel) node.module = sharedModule(node);
    if (node.op === "placeholder") {
      node.home = isSize(node) ? undefined : firstReader(node);
      node.module = node.home?.module ?? "";
    }
  }
}

function firstReader(node) {
  const readers = node.users.map((user) => (user.isView ? !isSize(user) && firstReader(user) : user));
  return readers.find((reader) => reader && reader.op !== "output");
}

const parentOf = (path) => path.slice(0, Math.max(path.lastIndexOf("."), 0));

/** A kernel that does the work of several modules, such as q, k and v, belongs to their parent. */
function sharedModule(kernel) {
  const parent = parentOf(kernel.module);
  for (let operand of kernel.operands) {
    while (operand?.isView) operand = operand.operands[0];
    const owner = operand?.op === "placeholder" && parentOf(operand.label);
    if (owner && owner !== kernel.module && parentOf(owner) === parent) return parent;
  }
  return kernel.module;
}

const recentViews = new Map();

async function loadView(graph, step, phase) {
  const about = graph.steps[step][phase];
  if (!recentViews.has(about)) {
    const packed = await unpack(graph, about.pack);
    const [nodes, removed] = [packed.nodes, packed.removed].map((rows) =>
      rows.map((row, place) => nodeOf(graph, row, place)),
    );
    const view = { step, phase, nodes, removed, byName: new Map(nodes.map((node) => [node.name, node])) };
    if (!Object.values(about.changes).some(Boolean)) {
      // It shares the pack of the last pass that changed anything.
      view.removed = [];
      for (const node of nodes) node.change = node.was = undefined;
    }
    linkNodes(view);
    if (recentViews.size >= 6) recentViews.delete(recentViews.keys().next().value);
    recentViews.set(about, view);
  }
  return recentViews.get(about);
}

const phasesOf = (step) => PHASES.filter((phase) => step?.[phase]?.nodes);
const stepNamed = (graph, name) => graph.steps.findIndex((step) => step.name === name);
const causesOf = (node) => (node.moves ?? [node.collective]).map((each) => each?.cause).filter(Boolean);
