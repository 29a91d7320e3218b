"""Finds the value that a user names, in the graph of full tensors and their layouts."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from tpcompile.api.plan import with_stars
from tpcompile.errors import ShardingError, suggestion
from tpcompile.tools.snapshot import Node

from .dry_run import Graph
from .explanation import Explanation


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
