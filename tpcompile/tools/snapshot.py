"""A graph as plain data, which holds on to no tensor and no FX node."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from tpcompile.api.report import Phase
from tpcompile.compiler.cost.ops import is_alias
from tpcompile.compiler.ir.node import Move, info
from tpcompile.compiler.ir.program import is_wait, phase_of, value_of
from tpcompile.compiler.ir.source import module_of, source_line
from tpcompile.compiler.ir.stored_layouts import stored_layouts
from tpcompile.layout import Layout


class Node(NamedTuple):
    name: str
    op: str  # such as `aten.mm.default`, `move`, `placeholder` or `output`
    inputs: tuple[str, ...]  # the names of the nodes that it reads
    arguments: str
    type: str  # such as `float32[2, 8]`: of the whole value before `localize`, and of the shard after it
    layout: Layout | None  # None before `propagate`, and for steps inside what one op became on a rank
    module: str  # such as `model.layers.0.mlp`, and empty outside all submodules
    phase: Phase
    source: str  # `file:line`, or `unknown`
    moves: tuple[Move, ...]  # before `localize`: the steps of a change of layout, each with its cause
    collective: int | None  # after it: the number in `Report.collectives` of the one that it starts
    kernel: str | None  # the name in `Report.kernels` of the one that it is part of
    is_view: bool  # or a wait, or arithmetic on sizes: it computes no element

    def __str__(self) -> str:
        line = f"{self.name}{self.type and ': ' + self.type} = {self.op}({self.arguments})"
        notes = [] if self.layout is None else [str(self.layout)]
        notes += [f"{move.step.kind}: {move.cause}" for move in self.moves]
        return f"{line}  # {' | '.join(notes)}" if notes else line


class Snapshots:
    """A node that no pass has touched since the last snapshot is described once, and shared."""

    def __init__(self) -> None:
        self._last: dict[fx.Node, tuple[tuple[Any, ...], Node]] = {}

    def take(self, graph: fx.Graph, phase: Phase | None = None) -> tuple[Node, ...]:
        """`phase` is that of a whole half, which may recompute nodes of the other."""
        seen, stored = {}, stored_layouts(graph)
        for node in graph.nodes:
            layout = stored.get(node) or info(node).layout or info(node).shard_of
            facts = (node.target, node.args, node.kwargs, layout, info(node), value_of(node), phase_of(node))
            if (known := self._last.get(node)) and all(map(operator.is_, known[0], facts)):
                seen[node] = known
            else:
                seen[node] = facts, _describe(node, layout, phase or phase_of(node))
        self._last = seen
        return tuple(described for _, described in seen.values())


def _describe(node: fx.Node, layout: Layout | None, phase: Phase) -> Node:
    meta, known, is_call = node.meta, info(node), node.op == "call_function"
    arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    return Node(
        name=node.name,
        op=_op(node),
        inputs=tuple(operand.name for operand in node.all_input_nodes),
        arguments=", ".join(arguments),
        type=type_of(meta.get("val", meta.get("example_value"))),
        layout=layout,
        module=module_of(node),
        phase=phase,
        source=source_line(node),
        moves=known.moves,
        collective=known.collective.number if known.collective and is_call else None,
        kernel=known.kernel.name if known.kernel and is_call else None,
        is_view=is_alias(node.target) or is_wait(node) or isinstance(value_of(node), torch.SymInt),
    )


def _op(node: fx.Node) -> str:
    if node.op in ("placeholder", "output", "get_attr"):
        return node.op
    if hasattr(node.target, "overloadpacket"):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def type_of(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return "SymInt" if isinstance(value, torch.SymInt) else ""
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
