// The list of passes, and the panel of what the chosen one changed.

const PURPOSES = {
  trace: "Dynamo's graph. The compile failed before any pass.",
  capture: "One device's forward and backward graph, as traced, with the mesh and the marks read.",
  deduplicate: "Computes equal values once.",
  choose_transport: "Decides what carries each mesh axis's collectives.",
  share_randomness: "Makes random values independent of the layout.",
  canonicalize: "Puts the graph in a form that shards well.",
  propagate: "Gives every value a layout.",
  reshard: "Inserts a move wherever an op needs another layout than its operand has.",
  chunk: "Splits work into parts, so that one part computes while another communicates.",
  bucket: "Merges small collectives.",
  order_collectives: "Fixes the order in which all ranks start the collectives.",
  verify_layouts: "Checks that layouts agree along every edge.",
  adopt_groups: "Finds the mesh from the collectives of a graph that is already sharded.",
  localize: "Turns the graph of full tensors into this rank's graph of shards.",
  choose_carriers: "Times the collectives that a kernel could carry, and picks the fastest way for each.",
  fuse: "Replaces ops with Triton kernels.",
  cut: "PyTorch partitions the graph into forward and backward, and chooses what to save.",
  overlap: "Orders the work so that it fills the waits for collectives.",
  fuse_collectives: "Moves collectives into the kernels of the products beside them.",
  transport: "Moves collectives to peer memory.",
};

/** From the partition on, nodes have the names that the timeline and Inductor know them by. */
const isPartitioned = () => state.graph.steps.slice(0, state.step + 1).some((step) => step.name === "cut");
const hasFailed = (step) => PHASES.some((phase) => step[phase]?.seconds === null);

function changeCounts(changes) {
  const kinds = Object.keys(CHANGES).filter((kind) => changes?.[kind]);
  return kinds.map((kind) => html("span", { class: kind, title: kind }, CHANGES[kind] + changes[kind]));
}

function drawPasses() {
  const { steps } = state.graph;
  const row = (step, number) => {
    const counts = changeCounts(step[state.phase]?.changes);
    const attributes = {
      class: classes("pass", number && !counts.length && "idle", hasFailed(step) && "failed"),
      "data-pass": step.name,
      "aria-current": number === state.step && "step",
      title: PURPOSES[step.name],
      onclick: () => show(() => atStep(number)),
    };
    return html(
      "button",
      attributes,
      html("b", {}, step.name),
      html("small", {}, hasFailed(step) ? "failed" : counts),
    );
  };
  fill(byId("passes"), steps.map(row));
  byId("previous").disabled = state.step <= 0;
  byId("next").disabled = state.step >= steps.length - 1;
}

function atStep(step) {
  const tab = ["node", "search"].includes(state.tab) ? state.tab : "changes";
  return state.graph.steps[step] && { step, tab };
}

function changesPanel({ view }) {
  const step = state.graph.steps[state.step];
  const about = step[state.phase];
  const lists = Object.keys(CHANGES).map((kind) => {
    const nodes = kind === "removed" ? view.removed : view.nodes.filter((node) => node.change === kind);
    const row = (node) => nodeRow(node, { step: state.step - (kind === "removed") });
    return (
      nodes.length > 0 &&
      section(
        [html("span", { class: kind }, CHANGES[kind]), ` ${nodes.length} ${kind}`],
        paged(nodes, row, 12),
      )
    );
  });
  const time =
    about.seconds === null ? "It failed, and left this graph." : `It took ${duration(about.seconds)}.`;
  return [
    html("h2", {}, step.name),
    html("p", {}, PURPOSES[step.name]),
    hint(`${plural(about.nodes, "node")} in ${state.phase}. ${time}`),
    lists.some(Boolean) ? lists : state.step > 0 && hint(`It changed nothing in ${state.phase}.`),
  ];
}
