"""Finds the value that a user names, and why it has its layout.

The reason, for each mesh axis, is the shortest chain of ops to an annotation.

Take a row-parallel layer, `y = all_reduce(x @ w.T)`. `y` is replicated, which explains nothing, so the search
goes back through its inputs to the product, a partial sum. From there it follows only values that are split
or partial over the axis, and ends at an annotation:

    all_reduce (replicated) <- mm (partial sum) <- permute (split on dim 0) <- w (split on dim 1)

A layout can also come from a later op, such as a mark on a result. So the search may step to a value's users,
but at a cost so high that any chain through its inputs wins.
"""

import heapq
import itertools
from fnmatch import fnmatchcase
from typing import NamedTuple

from tpcompile.api.plan import with_stars
from tpcompile.errors import ShardingError, suggestion

from ..recording import Node
from ..text import listed, short_source, table
from .dry_run import Graph
from .explanation import Explanation

USER_COST = 1000  # of a step to a user, where a step to an input costs 1
SHOWN_AT_EACH_END = 5  # of a long chain
_OPS = {"constrain": "mark", "from_shards": "stored", "to_shards": "stored", "placeholder": "input"}


class LayoutGraph:
    """The tensors of a graph after `reshard`. A move and the `getitem` of its result are one node."""

    def __init__(self, compiled: Graph) -> None:
        given = compiled.nodes_after("reshard")
        self.nodes: dict[str, Node] = {}
        self.users: dict[str, list[Node]] = {}
        self.parameters = {node: each.name for node, each in compiled.parameters.items()}
        for node in given.values():
            if node.op == "getitem" and (maker := given[node.inputs[0]]).layout is None:
                node = node._replace(op=maker.op, inputs=maker.inputs, moves=maker.moves)
            if node.layout is not None:
                node = node._replace(inputs=tuple(name for name in node.inputs if name in self.nodes))
                self.nodes[node.name] = node
                for name in node.inputs:
                    self.users.setdefault(name, []).append(node)
        # A split parameter's input is only its shard. Pass its name on to `from_shards`, the full tensor.
        for node in self.nodes.values():
            if node.op.startswith(("aten.view.", "aten.alias.", "tpcompile.from_shards.")) and node.inputs:
                users = self.users.get(node.name, ())
                is_on_the_way = "from_shards" in node.op or any(map(is_annotation, users))
                if is_on_the_way and node.inputs[0] in self.parameters:
                    self.parameters[node.name] = self.parameters[node.inputs[0]]


def is_annotation(node: Node) -> bool:
    return node.op == "constrain" or node.op.startswith(("tpcompile.from_shards", "tpcompile.to_shards"))


class NamedValue(NamedTuple):
    graph: LayoutGraph
    node: Node
    title: str


def find_value(e: Explanation, name: str) -> NamedValue:
    """A parameter, a module's result, a line's result, or a node of the graph."""
    graphs, name = [LayoutGraph(each) for each in e.graphs], name.strip()
    wanted = e.shortening.compiled_name(name) if e.shortening else name
    for graph in graphs:
        if found := _find(graph, wanted):
            like = f", as for {name}" if wanted != name else ""
            return NamedValue(graph, found[0], found[1] + like)
    known = {x for graph in graphs for x in graph.parameters.values()}
    known |= {node.module for graph in graphs for node in graph.nodes.values()}
    hint = suggestion(name, sorted({with_stars(x) for x in known if x}), always=True) if any(known) else ""
    raise ShardingError(f"{name!r} is no parameter, module, file.py:line or node of the graph. {hint}")


def _find(graph: LayoutGraph, name: str) -> tuple[Node, str] | None:
    def matches(full: str) -> bool:
        return full == name or fnmatchcase(full, name) or fnmatchcase(full, f"*.{name}")

    if parameter := next((x for x in graph.parameters.values() if matches(x)), None):
        return graph.nodes[[n for n, x in graph.parameters.items() if x == parameter][-1]], parameter
    made = [node for node in graph.nodes.values() if node.phase == "forward" and not node.moves]
    made = [node for node in made if node.name not in graph.parameters]
    paths = dict.fromkeys(node.module for node in made)
    modules = (path.rsplit(".", up)[0] for path in paths for up in range(path.count(".") + 1))
    if module := next(filter(matches, filter(None, modules)), None):
        return [n for n in made if f"{n.module}.".startswith(f"{module}.")][-1], f"The result of {module}"
    if line := [n for n in made if f"/{n.source}".endswith(f"/{name.removeprefix('./').lstrip('/')}")]:
        layer = _layer(line[0].module)
        return [n for n in line if _layer(n.module) == layer][-1], f"The result of {name}"
    return (graph.nodes[name], name) if name in graph.nodes else None


def _layer(module: str) -> list[str]:
    return [part for part in module.split(".") if part.isdecimal()]


def why(e: Explanation, value: NamedValue) -> str:
    graph, node, title = value
    lines = [f"{title}: {node.type}, {_layout(node)}"]
    for axis in (name for name, count in e.scenario.mesh.items() if count > 1):
        if axis in e.scenario.roles.token_axes:
            lines.append(
                f"Along {axis}: it is {_layout(node, axis)}. {_role(e, axis, node.name in graph.parameters)}"
            )
        elif chain := _chain(graph, node, axis):
            lines += [f"Along {axis}:", *table(_rows(chain, axis)), f"  {_origin(e, graph, chain[-1])}"]
        else:
            stored = next((w.origin for w in e.weights if w.name == graph.parameters.get(node.name)), None)
            reason = f"it is replicated, by {stored}" if stored else "nothing that it is made from is split"
            lines.append(f"Along {axis}: {reason}.")
    return "\n".join(lines)


def _role(e: Explanation, axis: str, of_weights: bool) -> str:
    """Along an axis with a role no annotation is needed, so there is no chain to show."""
    roles = listed(role for role, axes in e.scenario.roles.keywords().items() if axis in axes)
    if of_weights:
        effect = "splits the weights" if axis in e.scenario.fully_shard else "keeps the weights whole"
        effect += ", and shares out the experts" * (axis in e.scenario.expert_parallel)
    else:
        effect = f"splits the {'sequence' if axis in e.context_axes else 'batch'}"
    return f"The axis {effect}, for {roles}."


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
