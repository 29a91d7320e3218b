"""The record of one graph's compile, from which dumps, explanations and the page are made."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import fx

from tpcompile.api.report import Phase, Report
from tpcompile.compat.provenance import input_sources
from tpcompile.compiler.cost.machine import Machine, machine_of
from tpcompile.compiler.cost.ops import items_of, tasks_of
from tpcompile.compiler.ir.source import module_path
from tpcompile.compiler.overlap.timeline import play
from tpcompile.compiler.runner import Runner
from tpcompile.compiler.stage import StageEnd

from .snapshot import Node, Snapshots

PHASES: tuple[Phase, ...] = ("forward", "backward")
_STORES = re.compile(r"\b_(parameters|buffers)\.")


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

    def __init__(self, runner: Runner, traced: fx.GraphModule | None = None) -> None:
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
