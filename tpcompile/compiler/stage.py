"""What a stage of the pipeline is, and what observers are told of it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import fx

from tpcompile.api.report import Phase

from .dynamo.compilation import Compilation, Wrapper
from .ir.program import Half, Program

# What a stage works on: Dynamo's graph, AOTAutograd's joint graph, forward or backward, or the compiled call.
Level: TypeAlias = Literal["dynamo", "joint", "half", "wrapper"]


class Stage(NamedTuple):
    name: str
    level: Level
    run: Callable[..., Any]
    when: Callable[[Program], object] | None = None  # asked when the stage's turn comes


class StageEnd(NamedTuple):
    """A stage has just run, or failed."""

    name: str  # as in `Report.pass_seconds`: that of a half ends in its phase
    level: Level
    graph: fx.Graph
    phase: Phase | None = None  # of a half
    has_failed: bool = False
    has_wrapped: bool = False  # a wrapper found work to do in each call


Observer: TypeAlias = Callable[[StageEnd], None]


def on_dynamo(run: Callable[[Compilation], None]) -> Stage:
    return Stage(run.__name__, "dynamo", run)


def on_joint(run: Callable[[Program], None], when: Callable[[Program], object] | None = None) -> Stage:
    return Stage(run.__name__, "joint", run, when)


def on_half(name: str, run: Callable[[Half], None], when: Callable[[Program], object] | None = None) -> Stage:
    return Stage(name, "half", run, when)


def wrapper(run: Wrapper) -> Stage:
    return Stage(run.__name__, "wrapper", run)
