"""Why a value has its layout: for each mesh axis, the shortest chain of ops to an annotation."""

import heapq
from collections.abc import Iterator

from tpcompile.api.plan import with_stars
from tpcompile.tools.snapshot import Node

from .explanation import Explanation
from .text import place, table
from .values import Flow, NamedValue, is_annotation

LATER = 1000  # a value is explained by what it is made from, before by what reads it
ENDS = 5  # the steps shown at each end of a long chain
_OPS = {"constrain": "mark", "from_shards": "stored", "to_shards": "stored", "placeholder": "input"}


def why(e: Explanation, value: NamedValue) -> str:
    flow, node, title = value
    lines = [f"{title}: {node.type}, {_layout(node)}"]
    for axis in (name for name, count in e.setting.mesh.items() if count > 1):
        if chain := _chain(flow, node, axis):
            lines += [f"Along {axis}:", *table(list(_rows(chain, axis))), f"  {_origin(e, flow, chain[-1])}"]
        else:
            stored = next((w.origin for w in e.weights if w.name == flow.parameters.get(node.name)), None)
            reason = f"it is stored whole, by {stored}" if stored else "nothing that it is made from is split"
            lines.append(f"Along {axis}: {reason}.")
    return "\n".join(lines)


def _uses(node: Node, axis: str) -> bool:
    return node.layout is not None and any(each.name == axis for each in node.layout.axes)


def _chain(flow: Flow, start: Node, axis: str) -> list[Node]:
    """A whole value leads back to the last one that was not. From there the way stays on the axis."""
    heap, came_from = [(0, start.name, "")], dict[str, str]()
    while heap:
        cost, name, previous = heapq.heappop(heap)
        if name in came_from:
            continue
        came_from[name], node = previous, flow.nodes[name]
        if is_annotation(node) and (_uses(node, axis) or node.op == "constrain"):
            chain = [node]
            while came_from[chain[-1].name]:
                chain.append(flow.nodes[came_from[chain[-1].name]])
            return chain[::-1]
        steps = [(flow.nodes[x], 1) for x in node.inputs if not is_annotation(node)]
        if _uses(node, axis):
            steps += [(user, LATER) for user in flow.users.get(name, ())]
            steps = [(x, n) for x, n in steps if _uses(x, axis) or is_annotation(x)]
        for other, length in steps:
            heapq.heappush(heap, (cost + length, other.name, name))
    return []


def _rows(chain: list[Node], axis: str) -> Iterator[list[str]]:
    for number, (before, node) in enumerate(zip([None, *chain], chain, strict=False)):
        if ENDS <= number < len(chain) - ENDS and len(chain) > 2 * ENDS + 1:
            if number == ENDS:
                yield ["", f"({len(chain) - 2 * ENDS} more ops)", "", "", ""]
            continue
        link = "" if before is None else "from" if node.name in before.inputs else "for"
        op = node.moves[0].step.kind if node.moves else node.op.split(".")[:2][-1]
        op = _OPS.get(op, op)
        yield [
            link,
            f"{op} {node.type}",
            _layout(node, axis),
            node.module,
            place(node.source).replace("unknown", ""),
        ]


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
    return ", ".join(dict.fromkeys(parts)) or "whole"


def _origin(e: Explanation, flow: Flow, node: Node) -> str:
    if name := flow.parameters.get(node.name):
        origin = next(weight.origin for weight in e.weights if weight.name == name)
        return f"That is {name}, split by {origin}."
    if node.op == "constrain":
        return f"That is the mark at {node.source}."
    if "to_shards" in node.op:
        return f"That is stored as {with_stars(node.module) or 'the model'} keeps it."
    return "That is an input, which is given split."
