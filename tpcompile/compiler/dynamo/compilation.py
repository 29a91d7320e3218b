"""The state that the rewrites of Dynamo's graph share with the wrappers of the call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from torch import fx

from tpcompile.api.options import Options
from tpcompile.api.report import Note
from tpcompile.model.gathered import ReplicatedWeight
from tpcompile.runtime.context import WriteCount
from tpcompile.runtime.mesh import MeshAxis

from ..ir.program import DTensorInfo
from ..ir.result import CompileResult
from .consistency.calls import CallChecks

Run: TypeAlias = Callable[..., Any]
Wrapper: TypeAlias = Callable[["Compilation", Run], Run]
# Compiles from AOTAutograd on, and applies only the wrappers that lie inside the given one.
Recompile: TypeAlias = Callable[["Compilation", Wrapper], Run]


class OutputViews(NamedTuple):
    """Views of one tensor that are taken outside the graph. All numbers are positions among its outputs."""

    base: int
    base_geometry: list[int]  # its sizes, strides and offset
    view_geometries: dict[int, list[int]]  # by the position at which each view is returned


@dataclass
class CallPlan:
    """What the rewrites leave for the wrappers to do in each call. Numbers are those of inputs or outputs."""

    weight_outputs: dict[int, type[ReplicatedWeight]] = field(default_factory=dict)
    converted_inputs: dict[int, type] = field(default_factory=dict)  # to the classes that were traced
    write_counts: list[WriteCount] = field(default_factory=list)  # of the meshes whose weights are written
    new_axes: list[MeshAxis] = field(default_factory=list)  # whose process groups are still to be made
    unwrapped_inputs: list[int] = field(default_factory=list)  # parameters that are passed as their shards
    awaited_inputs: list[int] = field(default_factory=list)
    cache_outputs: list[int] = field(default_factory=list)  # that CUDA graphs will read in place
    output_views: list[OutputViews] = field(default_factory=list)
    output_count: int = 0  # before any were added for `output_views`


@dataclass
class Compilation:
    """One of Dynamo's graphs, on its way through the pipeline."""

    module: fx.GraphModule
    inputs: Sequence[Any]  # to trace with, and empty once the wrappers are made
    options: Options
    mode: str | None
    result: CompileResult
    report_key: object  # a recompile with the same key replaces the report
    recompile: Recompile
    settings: Mapping[str, Any] = field(default_factory=dict)  # Inductor's
    dtensors: DTensorInfo = field(default_factory=DTensorInfo)
    checks: CallChecks = field(default_factory=CallChecks)
    early_notes: Sequence[Note] = ()  # of the stages on Dynamo's graph, which a recompile skips
    call: CallPlan = field(default_factory=CallPlan)
