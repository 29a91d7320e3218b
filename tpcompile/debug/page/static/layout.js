// Places the boxes with dagre. Each open group is laid out alone, and is then one box of its parent.

const BOX_HEIGHT = 42;
const INPUT_HEIGHT = 24;
const GROUP_HEIGHT = 50;
const HEADER_HEIGHT = 28;
const PORT = 7;
const WIDEST_BOX = 260;

const ruler = document.createElement("canvas").getContext("2d");
const FONTS = Object.fromEntries(
  ["label", "note"].map((name) => [name, getComputedStyle(document.body).getPropertyValue(`--${name}-font`)]),
);

function widthOf(text, font) {
  ruler.font = FONTS[font];
  return ruler.measureText(text).width;
}

function closedSize(item) {
  if (isGroup(item)) {
    const chips = sum(groupChips(item).map(([, text]) => widthOf(text, "note") + 17));
    return { width: Math.max(Math.min(widthOf(item.label, "label") + 44, WIDEST_BOX), chips + 20), height: GROUP_HEIGHT };
  }
  const isInput = item.op === "placeholder";
  const text = Math.max(widthOf(boxLabel(item), isInput ? "note" : "label"), isInput ? 0 : widthOf(noteOf(item), "note"));
  return { width: Math.min(text + 26, WIDEST_BOX), height: isInput ? INPUT_HEIGHT : BOX_HEIGHT };
}

/** The size of an open `group`, with its boxes and edges at coordinates below its header. */
function layOut(group, isOpen) {
  const edges = edgesOf(group);
  const ports = ["in", "out"].map((port) => (edges.some((edge) => edge.from === port || edge.to === port) ? [port] : []));
  const items = [...ports[0], ...group.children, ...ports[1]];
  const numbers = new Map(items.map((item, number) => [item, number]));
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ nodesep: 16, edgesep: 10, ranksep: 24, marginx: 14, marginy: 10 });
  const boxes = items.map((item, number) => {
    const inside = typeof item !== "string" && isGroup(item) && isOpen(item) && layOut(item, isOpen);
    const size = typeof item === "string" ? { width: PORT, height: PORT } : inside || closedSize(item);
    const box = { item, inside, width: Math.ceil(size.width), height: size.height };
    graph.setNode(String(number), box);
    return box;
  });
  // A module that is called twice makes a cycle. The order of the program says which edge runs back.
  const endsOf = ({ from, to }) => [numbers.get(from), numbers.get(to)].sort((a, b) => a - b);
  for (const edge of edges) graph.setEdge(...endsOf(edge).map(String), {});
  if (items.length) dagre.layout(graph);
  const { width = 0, height = 0 } = graph.graph();
  return {
    width: Math.max(width, group.parent ? closedSize(group).width : 0),
    height: height + (group.parent ? HEADER_HEIGHT : 0),
    content: { width, height },
    boxes,
    edges: edges.map((edge) => {
      const ends = endsOf(edge);
      const points = routed(graph.edge(...ends.map(String)).points, ...ends.map((end) => boxes[end]));
      return { ...edge, points: items[ends[0]] === edge.from ? points : points.reverse() };
    }),
  };
}

/** dagre aims at the boxes' centres. These points leave the upper box's bottom for the lower one's top. */
function routed(points, upper, lower) {
  const between = points.slice(1, -1);
  const anchor = (box, toward, side) => {
    const reach = Math.max(0, box.width / 2 - 18);
    const x = box.x + Math.max(-reach, Math.min(reach, (toward.x - box.x) / 2));
    return { x, y: box.y + (side * box.height) / 2 };
  };
  const bends = between.length > 1 ? between : [];
  return [anchor(upper, bends[0] ?? lower, 1), ...bends, anchor(lower, bends.at(-1) ?? upper, -1)];
}
