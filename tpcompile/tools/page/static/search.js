// Finds the nodes of the chosen pass whose text has all the words of a query.

function textOf(node) {
  const { name, label, op, module, type, layout, kernel, source } = node;
  const words = [name, label, op, module, type, layout?.text, layout?.family, kernel];
  return [...words, shortPlace(source.place), ...causesOf(node)].join("\n").toLowerCase();
}

/** As `{node, phase}`, with views last and the ops that a word names first. */
async function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const { graph, step } = state;
  const found = [];
  for (const phase of words.length ? phasesOf(graph.steps[step]) : []) {
    for (const node of (await loadView(graph, step, phase)).nodes) {
      node.text ??= textOf(node);
      if (words.every((word) => node.text.includes(word))) found.push({ node, phase });
    }
  }
  const rank = ({ node }) =>
    words.includes(node.name) ? -2 : 2 * node.isView - words.includes(node.label.toLowerCase());
  return found.sort((a, b) => rank(a) - rank(b));
}

function searchPanel({ matches }) {
  if (!state.query.trim()) return hint("Type in the search box. Enter goes to the next match.");
  const title = `${plural(matches.length, "node")} after ${state.graph.steps[state.step].name}`;
  const row = ({ node, phase }) => nodeRow(node, { phase });
  return section(title, paged(matches, row));
}

async function nextMatch(goesBack) {
  const matches = await search(state.query);
  const now = matches.findIndex(({ node, phase }) => node.name === state.selected && phase === state.phase);
  const next = matches.at((goesBack ? Math.max(now, 0) - 1 : now + 1) % matches.length);
  return next && { phase: next.phase, selected: next.node.name, tab: "node" };
}

const searchBox = byId("search");
searchBox.oninput = () => show({ query: searchBox.value, tab: searchBox.value ? "search" : "report" });
searchBox.onkeydown = (event) => {
  if (event.key === "Enter") show(() => nextMatch(event.shiftKey));
};
