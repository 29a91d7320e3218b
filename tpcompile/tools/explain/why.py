"""Why a value has its layout: for each mesh axis, the shortest chain of ops to an annotation.

Take a row-parallel layer, `y = all_reduce(x @ w.T)`. `y` is replicated, which explains nothing, so the search
goes back through its inputs to the product, a partial sum. From there it follows only values that are split
or partial over the axis, and ends at an annotation:

    all_reduce (replicated) <- mm (partial sum) <- permute (split on dim 0) <- w (split on dim 1)

A layout can also come from a later op, such as a mark on a result. So the search may step to a value's users,
but at a cost so high that any chain through its inputs wins.
"""

import heapq
import itertools

from tpcompile.api.plan import with_stars
from tpcompile.tools.snapshot import Node
from tpcompile.tools.text import short_source, table

from .explanation import Explanation
from .lookup import LayoutGraph, NamedValue, is_annotation

USER_COST = 1000  # of a step to a user, where a step to an input costs 1
SHOWN_AT_EACH_END = 5  # of a long chain
_OPS = {"constrain": "mark", "from_shards": "stored", "to_shards": "stored", "placeholder": "input"}


def why(e: Explanation, value: NamedValue) -> str:
    graph, node, title = value
    lines = [f"{title}: {node.type}, {_layout(node)}"]
    for axis in (name for name, count in e.scenario.mesh.items() if count > 1):
        if chain := _chain(graph, node, axis):
            lines += [f"Along {axis}:", *table(_rows(chain, axis)), f"  {_origin(e, graph, chain[-1])}"]
        else:
            stored = next((w.origin for w in e.weights if w.name == graph.parameters.get(node.name)), None)
            reason = f"it is replicated, by {stored}" if stored else "nothing that it is made from is split"
            lines.append(f"Along {axis}: {reason}.")
    return "\n".join(lines)


def _is_sharded(node: Node, axis: str) -> bool:
    """Whether it is split or partial over the axis."""
    return node.layout is not None and any(each.name == axis for each in node.layout.axes)


def _chain(graph: LayoutGraph, start: Node, axis: str) -> list[Node]:
    """From `start` to an annotation, by Dijkstra's algorithm. Empty if there is none."""
    heap, came_from = [(0, start.name, "")], dict[str, str]()
    while heap:
        cost, name, previous = heapq.heappop(heap)
        if name in came_from:
            continue
        came_from[name], node = previous, graph.nodes[name]
        if is_annotation(node) and (_is_sharded(node, axis) or node.op == "constrain"):
            chain = [node]
            while came_from[chain[-1].name]:
                chain.append(graph.nodes[came_from[chain[-1].name]])
            return chain[::-1]
        steps = [(graph.nodes[x], 1) for x in node.inputs if not is_annotation(node)]
        if _is_sharded(node, axis):
            steps += [(user, USER_COST) for user in graph.users.get(name, ())]
            steps = [(x, n) for x, n in steps if _is_sharded(x, axis) or is_annotation(x)]
        for other, length in steps:
            heapq.heappush(heap, (cost + length, other.name, name))
    return []


def _rows(chain: list[Node], axis: str) -> list[list[str]]:
    hidden = len(chain) - 2 * SHOWN_AT_EACH_END
    rows = [_row(before, node, axis) for before, node in itertools.pairwise([None, *chain]) if node]
    if hidden > 1:
        rows[SHOWN_AT_EACH_END:-SHOWN_AT_EACH_END] = [["", f"({hidden} more ops)", "", "", ""]]
    return rows


def _row(before: Node | None, node: Node, axis: str) -> list[str]:
    link = "" if before is None else "from" if node.name in before.inputs else "for"
    op = node.moves[0].step.kind if node.moves else node.op.split(".")[:2][-1]
    source = short_source(node.source).replace("unknown", "")
    return [link, f"{_OPS.get(op, op)} {node.type}", _layout(node, axis), node.module, source]


def _layout(node: Node, axis: str | None = None) -> str:
    assert node.layout is not None
    parts = [
        f"split on dim {split.dim}" + (f" over {' and '.join(names)}" if axis is None else "")
        for split in node.layout.splits
        if (names := [each.name for each in split.axes if axis in (None, each.name)])
    ]
    parts += [
        f"partial {node.layout.reduction}" + (f" over {each.name}" if axis is None else "")
        for each in node.layout.partial
        if axis in (None, each.name)
    ]
    return ", ".join(dict.fromkeys(parts)) or "replicated"


def _origin(e: Explanation, graph: LayoutGraph, node: Node) -> str:
    if name := graph.parameters.get(node.name):
        origin = next(weight.origin for weight in e.weights if weight.name == name)
        return f"That is {name}, split by {origin}."
    if node.op == "constrain":
        return f"That is the mark at {node.source}."
    if "to_shards" in node.op:
        return f"That is stored as {with_stars(node.module) or 'the model'} keeps it."
    return "That is an input, which is given split."
