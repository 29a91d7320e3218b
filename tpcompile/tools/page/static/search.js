// Finds the nodes of the chosen pass whose text has all the words of a query.

function textOf(node) {
  node.text ??= [
    node.name,
    node.label,
    node.op,
    node.module,
    node.type,
    node.layout?.text,
    node.layout?.family,
    node.kernel,
  ]
    .concat(shortPlace(node.source.place), causesOf(node))
    .join("\n")
    .toLowerCase();
  return node.text;
}

/** As `{node, phase}`, with views last and the ops that a word names first. */
async function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const { graph, step } = state;
  const found = [];
  for (const phase of words.length ? phasesOf(graph.steps[step]) : []) {
    for (const node of (await loadView(graph, step, phase)).nodes) {
      if (words.every((word) => textOf(node).includes(word))) found.push({ node, phase });
    }
  }
  const rank = ({ node }) =>
    words.includes(node.name) ? -2 : 2 * node.isView - words.includes(node.label.toLowerCase());
  return found.sort((a, b) => rank(a) - rank(b));
}

function searchPanel({ matches }) {
  if (!state.query.trim()) return hint("Type in the search box. Enter goes to the next match.");
  const title = `${plural(matches.length, "node")} after ${state.graph.steps[state.step].name}`;
  return section(
    title,
    paged(matches, ({ node, phase }) => nodeRow(node, { phase })),
  );
}

async function nextMatch(goesBack) {
  const matches = await search(state.query);
  const now = matches.findIndex(({ node, phase }) => node.name === state.selected && phase === state.phase);
  const next = matches.at((goesBack ? Math.max(now, 0) - 1 : now + 1) % matches.length);
  return next && { phase: next.phase, selected: next.node.name, tab: "node" };
}

function attachSearch() {
  const box = byId("search");
  box.oninput = () => show({ query: box.value, tab: box.value ? "search" : "report" });
  box.onkeydown = (event) => {
    if (event.key === "Enter") show(() => nextMatch(event.shiftKey));
  };
}
