// What the user has chosen, and the one function that redraws the page from it.

const PANELS = { report: reportPanel, changes: changesPanel, node: nodePanel, search: searchPanel };
const state = {
  graph: null,
  step: 0,
  phase: "forward",
  selected: null, // the name of a node
  open: null, // the ids of the open groups
  showsViews: false,
  query: "",
  tab: "report",
};
/** What is on the screen. */
const scene = { view: null, tree: null, selected: null, matches: [], shownView: null, picture: "" };

let redraws = Promise.resolve();
let queued = 0;

/**
 * Changes the state and redraws, after all earlier calls. The group `keep` stays where it is on the screen.
 * Changes that depend on the state come as a function, which may be async and may return none.
 */
function show(changes, { keep } = {}) {
  queued++;
  document.body.setAttribute("aria-busy", "true");
  redraws = redraws
    .then(typeof changes === "function" ? changes : () => changes)
    .then((found) => found && redraw(found, keep))
    .catch(reportError)
    .finally(() => document.body.setAttribute("aria-busy", String(--queued > 0)));
}

async function redraw(changes, keep) {
  const { graph } = Object.assign(state, changes);
  const phases = phasesOf(graph.steps[state.step]);
  drawTotals();
  if (phases.length) {
    if (!phases.includes(state.phase)) state.phase = phases[0];
    await redrawGraph("selected" in changes || "step" in changes, keep);
  }
  const choice = (name, role) => (value) => {
    const onclick = () => show({ [name]: value });
    return html("button", { role, "aria-selected": String(state[name] === value), onclick }, value);
  };
  const tabs = phases.length ? Object.keys(PANELS) : [(state.tab = "report")];
  drawPasses();
  fill("phases", phases.map(choice("phase")));
  fill("tabs", tabs.map(choice("tab", "tab")));
  if (keep === undefined) {
    fill("panel", await PANELS[state.tab](scene));
    byId("panel").scrollTop = 0;
  }
}

const isIdle = (node) => node.isView || (node.op === "placeholder" && !node.home);

async function redrawGraph(follows, keep) {
  const view = await loadView(state.graph, state.step, state.phase);
  const selected = view.byName.get(state.selected);
  const shownView = state.showsViews || (selected && isIdle(selected) && selected);
  const isNewTree = view !== scene.view || shownView !== scene.shownView;
  const isNewPhase = view.phase !== scene.view?.phase;
  if (isNewTree) {
    scene.tree = buildTree(view, (node) => state.showsViews || node === selected || !isIdle(node));
    drawLegend(scene.tree.nodes);
  }
  Object.assign(scene, { view, selected, shownView, matches: await search(state.query) });
  state.open ??= new Set(initiallyOpen(scene.tree));
  if (follows && selected?.parent) for (const group of lineage(selected.parent)) state.open.add(group.id);
  const picture = JSON.stringify([[...state.open], state.tab === "changes"]);
  if (isNewTree || picture !== scene.picture) {
    const kept = () => (keep === undefined ? nodeBox(state.selected) : groupBox(keep));
    keepingInPlace(kept, () => drawGraph(scene.tree));
    scene.picture = picture;
  }
  highlight(selected, scene.matches);
  if (isNewPhase) {
    const innermost = groupBox(initiallyOpen(scene.tree).at(-1));
    viewport.scrollTo((viewport.scrollWidth - viewport.clientWidth) / 2, 0);
    if (innermost) bringIntoView(innermost);
    await drawTimeline(state);
  }
  if (follows && selected?.parent) bringIntoView(boxOf(selected));
  highlightTimeline(selected);
}

function openGraph(graph) {
  colourLayouts(graph);
  scene.view = null;
  for (const id of ["canvas", "legend", "lanes", "tracks", "forecast"]) fill(id);
  byId("failure").hidden = !graph.error;
  fill("failure", bold("The compile failed. "), graph.error?.match(/^(?!Traceback)\S.*/m)?.[0]);
  const failed = graph.steps.findIndex(hasFailed);
  const step = failed >= 0 ? failed : graph.steps.length - 1;
  const phase = PHASES.find((each) => graph.steps[step]?.[each]?.seconds === null) ?? "forward";
  show({ graph, step, phase, selected: null, open: null, tab: "report" });
}

const { graphs } = DOCUMENT;
fill("title", DOCUMENT.title);
const option = (_, i) => html("option", { value: i }, `Graph ${i + 1} of ${graphs.length}`);
fill("graphs", graphs.map(option));
byId("graphs").hidden = graphs.length < 2;
byId("graphs").onchange = (event) => openGraph(graphs[event.target.value]);
byId("previous").onclick = () => show(() => atStep(state.step - 1));
byId("next").onclick = () => show(() => atStep(state.step + 1));
byId("views").onchange = (event) => show({ showsViews: event.target.checked });
byId("fold").onclick = () => show({ open: new Set() });
document.onkeydown = (event) => {
  const action = { "[": "previous", "]": "next", "/": "search" }[event.key];
  if (!action || event.target === searchBox || event.metaKey) return;
  event.preventDefault();
  byId(action)[action === "search" ? "focus" : "click"]();
};
if (graphs.length) openGraph(graphs[0]);
else fill("panel", hint("No graph was compiled."));
document.body.setAttribute("aria-busy", String(queued > 0));
