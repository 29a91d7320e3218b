// Places the boxes with dagre. Each open group is laid out alone, and is then one box of its parent.

const BOX_HEIGHT = 42;
const INPUT_HEIGHT = 24;
const GROUP_HEIGHT = 50;
const HEADER_HEIGHT = 28;
const GAP = 26; // between rows
const MARGIN = 12;
const PORT = 7;
const WIDEST_BOX = 260;

const ruler = document.createElement("canvas").getContext("2d");
const fontOf = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}-font`);
const FONTS = { label: fontOf("label"), note: fontOf("note") };

function widthOf(text, font) {
  ruler.font = FONTS[font];
  return ruler.measureText(text).width;
}

function closedSize(item) {
  if (isGroup(item)) {
    const chips = sum(groupChips(item).map(([, text]) => widthOf(text, "note") + 17));
    const label = Math.min(widthOf(item.label, "label") + 44, WIDEST_BOX);
    return { width: Math.max(label, chips + 20), height: GROUP_HEIGHT };
  }
  const around = (text, height) => ({ width: Math.min(text + 26, WIDEST_BOX), height });
  if (item.op === "placeholder") return around(widthOf(boxLabel(item), "note"), INPUT_HEIGHT);
  return around(Math.max(widthOf(boxLabel(item), "label"), widthOf(noteOf(item), "note")), BOX_HEIGHT);
}

/** The size of an open `group`, with its boxes and edges at coordinates below its header. */
function layOut(group) {
  const edges = edgesOf(group);
  const port = (name) => (edges.some((edge) => edge.from === name || edge.to === name) ? [name] : []);
  const items = [...port("in"), ...topologicalOrder(group.children, edges), ...port("out")];
  const numbers = new Map(items.map((item, number) => [item, number]));
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ nodesep: 16, edgesep: 10, ranksep: GAP });
  const boxes = items.map((item, number) => {
    const inside = typeof item !== "string" && isGroup(item) && state.open.has(item.id) && layOut(item);
    const size = typeof item === "string" ? { width: PORT, height: PORT } : inside || closedSize(item);
    const box = { item, inside, width: Math.ceil(size.width), height: size.height };
    graph.setNode(String(number), box);
    return box;
  });
  const endsOf = ({ from, to }) => [numbers.get(from), numbers.get(to)].sort((a, b) => a - b);
  for (const edge of edges) graph.setEdge(...endsOf(edge).map(String), {});
  if (items.length) dagre.layout(graph);
  const lines = edges.map((edge) => {
    const ends = endsOf(edge);
    const points = routed(graph.edge(...ends.map(String)).points, ...ends.map((end) => boxes[end]));
    return { ...edge, points: items[ends[0]] === edge.from ? points : points.reverse() };
  });
  const content = framed([...boxes, ...lines.flatMap((line) => line.points)]);
  const width = Math.max(content.width, group.parent ? closedSize(group).width : 0);
  return { width, height: content.height + HEADER_HEIGHT, content, boxes, edges: lines };
}

/** Moves boxes and points to just inside the margin, and returns the size with it. dagre's ignores edges. */
function framed(things) {
  const extent = (axis, size) => {
    const reach = (side) =>
      things.reduce((far, x) => Math.max(far, side * x[axis] + (x[size] ?? 0) / 2), -Infinity);
    const [before, after] = things.length ? [reach(-1), reach(1)] : [0, 0];
    for (const thing of things) thing[axis] += before + MARGIN;
    return before + after + 2 * MARGIN;
  };
  return { width: extent("x", "width"), height: extent("y", "height") };
}

/** dagre's points alternate between the gaps and the rows that an edge passes. It turns only in the gaps. */
function routed(points, upper, lower) {
  const [rows, gaps] = [0, 1].map((parity) => points.filter((_, i) => i % 2 === parity));
  const passed = rows.slice(1, -1);
  const anchor = (box, toward) => {
    const reach = Math.max(0, box.width / 2 - 18);
    return box.x + Math.max(-reach, Math.min(reach, toward.x - box.x));
  };
  const last = anchor(lower, passed.at(-1) ?? upper);
  const xs = [anchor(upper, passed[0] ?? { x: last }), ...passed.map((row) => row.x), last];
  const turns = gaps.flatMap(({ y }, i) => [
    { x: xs[i], y: y - GAP / 2 },
    { x: xs[i + 1], y: y + GAP / 2 },
  ]);
  return [{ x: xs[0], y: upper.y + upper.height / 2 }, ...turns, { x: last, y: lower.y - lower.height / 2 }];
}
