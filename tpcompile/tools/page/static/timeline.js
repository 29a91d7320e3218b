// The cost model's timeline of forward or backward: a lane of compute, and one for each mesh axis.

const LANE_HEIGHT = 22;
const tracks = byId("tracks");
const timeline = { bars: new Map(), zoom: 1, total: 0 };

async function drawTimeline({ graph, phase }) {
  const rows = phase in graph.timelines ? await unpack(graph, graph.timelines[phase]) : [];
  const spans = rows.map(([kind, node, start, end, axis]) => ({ kind, node, start, end, axis }));
  const ofKind = (kind) => spans.filter((span) => span.kind === kind);
  const seconds = (kind) => sum(ofKind(kind).map((span) => span.end - span.start));
  const total = (timeline.total = spans.reduce((latest, span) => Math.max(latest, span.end), 0));
  for (const id of ["lanes", "tracks"]) fill(id);
  timeline.bars = new Map();
  if (!total) return fill("forecast", hint("There is none for this graph."));
  const axes = [...new Set(ofKind("communication").map((span) => span.axis))].sort();
  const bars = spans.map((span) => {
    const lane = span.kind === "communication" ? axes.indexOf(span.axis) + 1 : 0;
    const bar = svg("rect", {
      class: span.kind,
      x: `${(100 * span.start) / total}%`,
      width: `${(100 * (span.end - span.start)) / total}%`,
      y: lane * LANE_HEIGHT + 2,
      height: LANE_HEIGHT - 4,
    });
    return Object.assign(bar, { span });
  });
  timeline.bars = Map.groupBy(bars, (bar) => bar.span.node);
  const figure = (kind, name) => styled(`figure ${kind}`, bold(duration(seconds(kind))), ` ${name}`);
  const basis = `By the cost model, with ${graph.machine}. Nothing was timed.`;
  fill(
    "forecast",
    bold(`${phase} ${duration(total)}`),
    figure("compute", "compute"),
    figure("communication", "communication"),
    figure("wait", "exposed"),
    html("span", { class: "hint", title: basis }, basis),
  );
  const lanes = ["compute", ...axes].map((name) => html("div", {}, name));
  const picture = svg("svg", { height: lanes.length * LANE_HEIGHT }, bars);
  fill("lanes", lanes);
  fill("tracks", html("div", {}, picture, html("div", { id: "ticks" })));
  zoomTimeline(1 / timeline.zoom);
}

function zoomTimeline(factor, at = middleOf(tracks).x) {
  if (!tracks.firstChild) return;
  const offset = at - tracks.getBoundingClientRect().x;
  const share = (tracks.scrollLeft + offset) / tracks.scrollWidth;
  timeline.zoom = Math.min(512, Math.max(1, timeline.zoom * factor));
  tracks.firstChild.style.width = `${100 * timeline.zoom}%`;
  tracks.scrollLeft = share * tracks.scrollWidth - offset;
  const rough = timeline.total / timeline.zoom / 12;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((digit) => digit * decade >= rough);
  const tick = (_, i) =>
    html("span", { style: { left: `${(100 * i * step) / timeline.total}%` } }, i ? duration(i * step) : "0");
  fill("ticks", Array.from({ length: Math.ceil(timeline.total / step - 0.5) }, tick));
}

function highlightTimeline(selected) {
  for (const bar of tracks.querySelectorAll(".selected")) bar.classList.remove("selected");
  for (const bar of (isPartitioned() && timeline.bars.get(selected?.name)) || []) {
    bar.classList.add("selected");
    bar.parentNode.append(bar); // on top of its neighbours
    bar.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
}

byId("time-in").onclick = () => zoomTimeline(2);
byId("time-out").onclick = () => zoomTimeline(1 / 2);
tracks.onwheel = (event) => {
  if (Math.abs(event.deltaY) <= Math.abs(event.deltaX)) return;
  event.preventDefault();
  zoomTimeline(Math.exp(-event.deltaY / 300), event.x);
};
tracks.onclick = ({ target: { span } }) => {
  if (!span) return;
  // A kernel may have absorbed the node since it was scheduled.
  const step =
    isPartitioned() && scene.view.byName.has(span.node) ? state.step : stepNamed(state.graph, "overlap");
  show({ step, selected: span.node, tab: "node" });
};
tracks.onpointerover = ({ target }) => {
  if (!target.span) return;
  const { node, kind, start, end } = target.span;
  const known = isPartitioned() && scene.view.byName.get(node);
  const name = known ? `${known.label} in ${known.module || "the model"}` : node;
  const what = kind === "wait" ? "exposed communication" : kind;
  target.replaceChildren(svg("title", {}, `${name}: about ${duration(end - start)} of ${what}`));
};
