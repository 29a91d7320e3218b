"""The record of one graph's compile, from which dumps, explanations and the page are made.

Its graphs are plain data, which holds on to no tensor and no FX node.
"""

import operator
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from tpcompile.api.report import Phase, Report
from tpcompile.compat.provenance import input_sources
from tpcompile.compiler.cost.machine import Machine, machine_of
from tpcompile.compiler.cost.ops import is_alias, items_of, tasks_of
from tpcompile.compiler.ir.node import Move, info
from tpcompile.compiler.ir.program import is_wait, phase_of, value_of
from tpcompile.compiler.ir.source import module_of, module_path, source_line
from tpcompile.compiler.ir.stored_layouts import stored_layouts
from tpcompile.compiler.overlap.timeline import play
from tpcompile.compiler.runner import PipelineRunner
from tpcompile.compiler.stage import StageEnd
from tpcompile.layout import Layout

PHASES: tuple[Phase, ...] = ("forward", "backward")
_STORES = re.compile(r"\b_(parameters|buffers)\.")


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


class RecordedStage(NamedTuple):
    """The graph after a pass."""

    name: str  # as in `Report.pass_seconds`
    half: Phase | None  # None before the cut
    nodes: tuple[Node, ...]


class Span(NamedTuple):
    """An estimate, in seconds from the start of its half.

    In a `wait`, communication is exposed: the rank waits for a collective, or spends its cores on one.
    """

    kind: Literal["compute", "wait", "communication"]
    node: str  # its name in the stage `overlap_<phase>`
    start: float
    end: float
    axis: str = ""


class Generated(NamedTuple):
    """What Inductor made of a half."""

    code: str
    origins: dict[str, list[str]]  # the names of the nodes behind each call, by its `kernel:number`


class Recording:
    """Follows `runner` from now on. With `traced`, Dynamo's graph, the inputs get the user's names."""

    def __init__(self, runner: PipelineRunner, traced: fx.GraphModule | None = None) -> None:
        self.result = runner.result
        self.stages: list[RecordedStage] = []
        self.timelines: dict[Phase, list[Span]] = {}
        self.machine: Machine | None = None  # for which the timelines are estimated
        self.inputs: dict[str, str] = {}  # such as `blocks.0.query.weight`, by the name of its node
        self.generated: dict[Phase, Generated] = {}
        self.error: str | None = None  # for the caller to set, if the compile fails
        self._runner, self._traced, self._snapshots = runner, traced, Snapshots()
        runner.observers.append(self.observe)

    @property
    def report(self) -> Report:
        return self.result.report()

    def observe(self, end: StageEnd) -> None:
        """Keeps the stages of AOTAutograd's graphs, whose nodes can be followed from one to the next."""
        if end.level in ("joint", "half"):
            self.add(end)

    def add(self, end: StageEnd) -> None:
        if self._traced is not None and not self.stages:
            sources = input_sources(self._traced.graph, end.graph)
            self.inputs = {node: _STORES.sub("", module_path(text)) for node, text in sources.items()}
        self.stages.append(RecordedStage(end.name, end.phase, self._snapshots.take(end.graph, end.phase)))
        if end.phase and end.name == f"overlap_{end.phase}" and not end.has_failed:
            self.machine = machine_of(self._runner.program)
            self.timelines[end.phase] = list(_spans(list(end.graph.nodes), self.machine))

    def nodes_after(self, name: str) -> dict[str, Node]:
        """By their names. There are none if the stage did not run."""
        return {node.name: node for stage in self.stages if stage.name == name for node in stage.nodes}


def _spans(nodes: list[fx.Node], machine: Machine) -> Iterator[Span]:
    tasks = tasks_of(items_of(nodes, machine), machine.device)
    for node, task, (start, end, arrival) in zip(nodes, tasks, play(tasks), strict=True):
        if end > start:
            communicates = task.waits_for is not None or task.link is not None
            yield Span("wait" if communicates else "compute", node.name, start, end)
        if arrival is not None:
            yield Span("communication", node.name, arrival - task.link_seconds, arrival, str(task.link))
