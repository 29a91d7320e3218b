// Finds the edges between the boxes of each group.

const HUB = 6; // a box with more edges than this is a hub

/** The shown node behind `operand`, through hidden views. */
function shownOrigin(operand) {
  while (operand && !operand.parent) operand = isSize(operand) ? undefined : operand.operands[0];
  return operand;
}

const shownUsers = (node) =>
  node.users.flatMap((user) => (user.parent ? user : isSize(user) ? [] : shownUsers(user)));

/** An edge is drawn in each group that it passes, from or to the group's "in" or "out" if it leaves. */
function connect(nodes) {
  const add = (group, from, to, tint) => {
    if (!group.edges.has(from)) group.edges.set(from, new Map());
    if (!group.edges.get(from).has(to)) group.edges.get(from).set(to, { from, to, tint });
  };
  for (const node of nodes) {
    const to = lineage(node);
    for (const operand of node.operands) {
      const from = lineage(shownOrigin(operand));
      if (!from.length) continue;
      const tint = operand.tint ?? from.at(-1).tint;
      const fork = from.findIndex((item, depth) => item !== to[depth]);
      // Nearly every module saves something for backward, so those edges would hide the real ones.
      if (node.op === "output" && from.at(-1).users.some((user) => user !== node && !user.isView)) continue;
      add(to[fork - 1], from[fork], to[fork], tint);
      for (let i = fork + 1; i < to.length; i++) add(to[i - 1], "in", to[i], tint);
      if (node.op === "output") continue;
      for (let i = fork + 1; i < from.length; i++) add(from[i - 1], from[i], "out", tint);
    }
  }
}

/** Leaves out the edges of a hub, such as a mask that every layer reads, unless a box has no other edge. */
function edgesOf(group) {
  let edges = [...group.edges.values()].flatMap((targets) => [...targets.values()]);
  for (const [near, far] of Object.entries({ from: "to", to: "from" })) {
    const [atNear, atFar] = [near, far].map((end) => Map.groupBy(edges, (edge) => edge[end]));
    const isAtHub = (edge) => atNear.get(edge[near]).length > HUB;
    const isNeeded = (edge) => atFar.get(edge[far]).every(isAtHub) && atFar.get(edge[far])[0] === edge;
    edges = edges.filter((edge) => !isAtHub(edge) || isNeeded(edge) || atNear.get(edge[near])[0] === edge);
  }
  return edges;
}

/** Each box after those that it reads. In a cycle, as when a module is called twice, the earliest wins. */
function topologicalOrder(children, edges) {
  const [left, ordered] = [new Set(children), []];
  const incoming = Map.groupBy(edges, (edge) => edge.to);
  const isReady = (child) => !incoming.get(child)?.some((edge) => left.has(edge.from));
  while (left.size) {
    ordered.push([...left].find(isReady) ?? [...left][0]);
    left.delete(ordered.at(-1));
  }
  return ordered;
}
