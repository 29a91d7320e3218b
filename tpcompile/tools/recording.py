"""The record of one graph's compile, from which dumps, explanations and the page are made."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import fx

from tpcompile.api.report import Phase, Report
from tpcompile.compat.provenance import input_sources
from tpcompile.compiler.cost.machine import Machine
from tpcompile.compiler.cost.ops import tasks_of
from tpcompile.compiler.ir.source import module_path
from tpcompile.compiler.overlap.schedule import items_of
from tpcompile.compiler.overlap.timeline import play
from tpcompile.compiler.pipeline import Pipeline

from .snapshot import Node, Snapshots

PHASES: tuple[Phase, ...] = ("forward", "backward")
_HALVES = {f"{name}_{phase}": phase for name in ("cut", "overlap", "transport") for phase in PHASES}
_STORES = re.compile(r"\b_(parameters|buffers)\.")


class Stage(NamedTuple):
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
    """Follows `pipeline` from now on. With `traced`, Dynamo's graph, the inputs get the user's names."""

    def __init__(self, pipeline: Pipeline, traced: fx.GraphModule | None = None) -> None:
        self.result, self.options = pipeline.result, pipeline.options
        self.stages: list[Stage] = []
        self.timelines: dict[Phase, list[Span]] = {}
        self.machine: Machine | None = None  # for which the timelines are estimated
        self.inputs: dict[str, str] = {}  # such as `blocks.0.query.weight`, by the name of its node
        self.generated: dict[Phase, Generated] = {}
        self.error: str | None = None  # for the caller to set, if the compile fails
        self._pipeline, self._traced, self._snapshots = pipeline, traced, Snapshots()
        pipeline.observers.append(self.observe)

    @property
    def report(self) -> Report:
        return self.result.report()

    def observe(self, name: str, graph: fx.Graph) -> None:
        half = _HALVES.get(name)
        if self._traced is not None and not self.stages:
            sources = input_sources(self._traced.graph, graph)
            self.inputs = {node: _STORES.sub("", module_path(text)) for node, text in sources.items()}
        self.stages.append(Stage(name, half, self._snapshots.take(graph, half)))
        if half and name == f"overlap_{half}" and name in self.result.stage_seconds:
            self.machine = self._pipeline.machine
            self.timelines[half] = list(_spans(list(graph.nodes), self.machine))

    def stage(self, name: str) -> Stage | None:
        return next((stage for stage in self.stages if stage.name == name), None)


def _spans(nodes: list[fx.Node], machine: Machine) -> Iterator[Span]:
    tasks = tasks_of(items_of(nodes, machine), machine.device)
    for node, task, (start, end, arrival) in zip(nodes, tasks, play(tasks), strict=True):
        if end > start:
            communicates = task.waits_for is not None or task.link is not None
            yield Span("wait" if communicates else "compute", node.name, start, end)
        if arrival is not None:
            yield Span("communication", node.name, arrival - task.link_seconds, arrival, str(task.link))
