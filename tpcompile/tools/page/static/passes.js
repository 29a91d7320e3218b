// The list of passes, and the panel of what the chosen one changed.

const PURPOSES = {
  trace: "Dynamo's graph. The compile failed before any pass.",
  capture: "One device's forward and backward graph, as traced, with the mesh and the marks read.",
  deduplicate: "Computes equal values once.",
  group_experts: "Gives each mixture of experts its own sort of the tokens.",
  note_randomness: "Notes whether the graph draws random numbers, which all ranks must then draw alike.",
  adopt_groups: "Finds the mesh from the collectives of a graph that is already sharded.",
  choose_transport: "Decides what carries each mesh axis's collectives.",
  share_randomness: "Makes random values independent of the layout.",
  canonicalize: "Puts the graph in a form that shards well.",
  hide_flex: "Puts an op with a sharding rule in the place of each FlexAttention.",
  prepare_attention: "Chooses what attention exchanges on a split sequence, and keeps its mask from being built.",
  propagate: "Gives every value a layout.",
  reshard: "Inserts a move wherever an op needs another layout than its operand has.",
  find_gathered_outputs: "Notes the outputs that are gathered, to warn if nothing reads them.",
  find_waste: "Names the products that several ranks compute alike, and the weights that move.",
  tidy: "Removes the bookkeeping of DTensor and torch.distributed from around the collectives.",
  merge_reductions: "Adds partial sums before they are reduced, so that one collective does for several.",
  lift: "Rewrites each of the model's own collectives as a move between layouts.",
  chunk: "Splits work into parts, so that one part computes while another communicates.",
  bucket: "Merges small collectives, and those of a layer's weights.",
  dispatch_tokens: "Sends each token to the ranks that hold its experts, and back.",
  order_collectives: "Fixes the order in which all ranks start the collectives.",
  plan_repeats: "Picks the collectives that backward runs again, so that their results need not be kept.",
  prefetch: "Moves each gather of weights about a layer ahead of its use.",
  verify_layouts: "Checks that layouts agree along every edge.",
  record_schedule: "Notes the collectives as all ranks see them, so that the ranks can be compared.",
  localize: "Turns the graph of full tensors into this rank's graph of shards.",
  choose_carriers: "Times the collectives that a kernel could carry, and picks the fastest way for each.",
  fuse: "Replaces ops with Triton kernels.",
  recompute: "Gives backward its own copies of the repeated collectives, and of the ops around them.",
  restore_flex: "Puts FlexAttention back, with functions that see the global head and batch.",
  record_peer_access: "Notes the mesh axes whose ranks must reach each other's memory.",
  keep_old_values: "Copies the inputs that forward overwrites, in case backward recomputes from them.",
  anchor_backward: "Keeps the backward collectives whose results a rank with empty shards does not use.",
  cut: "PyTorch partitions the graph into forward and backward, and chooses what to save.",
  overlap: "Orders the work so that it fills the waits for collectives.",
  verify: "Checks that the planned collectives are in order, and that none is disturbed in flight.",
  report_foreign: "Reports the collectives that the model calls itself and that run as they were written.",
  fuse_collectives: "Moves collectives into the kernels of the products beside them.",
  transport: "Moves collectives to peer memory.",
  fence: "Keeps Inductor's fusions from moving a wait ahead of the work that should hide it.",
  direct_calls: "Takes the dispatcher out of the calls that Inductor's code makes to our ops.",
  exclude_from_capture: "Names the ops that wait on the host, and so must stay outside CUDA graphs.",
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
    return html("button", attributes, bold(step.name), small(hasFailed(step) ? "failed" : counts));
  };
  fill("passes", steps.map(row));
  byId("passes").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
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
    const title = [styled(kind, CHANGES[kind]), ` ${nodes.length} ${kind}`];
    return nodes.length > 0 && section(title, paged(nodes, row, 12));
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
