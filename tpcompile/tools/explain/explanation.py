"""Compiles a scenario on fake tensors, and collects what the passes did."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from tpcompile.api.options import Options
from tpcompile.api.plan import Plan
from tpcompile.api.report import Report
from tpcompile.api.roles import NO_ROLES
from tpcompile.compat import tree_leaves
from tpcompile.compat.provenance import needs_values
from tpcompile.errors import ShardingError
from tpcompile.interpreter import collecting_rarely, quietly
from tpcompile.model.distribute import roles_of
from tpcompile.runtime.mesh import axes_of

from ..loading.calling import is_sharded, loss_in, shard_model, split_batch
from ..loading.loader import LoadedModel, error_location, error_summary, load
from ..scenario import ROLES, Scenario
from ..text import root_cause
from .dry_run import Graph, dry_run, fake_mesh
from .extrapolation import extrapolate
from .hardware import HARDWARE, Hardware
from .memory import Memory, estimate_memory
from .repeats import Shortening, find_shortening
from .totals import StepTotals, Time, totals_of
from .weights import Weight, origins_of, stored_plan, weights_of

MAX_DEPTHS = 4  # that are tried before every layer is compiled


@dataclass
class Explanation:
    scenario: Scenario  # with the batch, length and dtype that were used
    hardware: Hardware
    has_loss: bool
    axes: Mapping[str, tuple[int, ...]]  # the ranks of the first rank's group along each axis
    plan: Plan
    weights: list[Weight]
    memory: Memory
    totals: StepTotals
    graphs: list[Graph]
    shortening: Shortening | None  # if `graphs` have fewer layers. All other fields are for the full depth.

    @property
    def step(self) -> Report:
        """Everything that one step runs."""
        step = Report()
        for report, calls in zip(self.totals.reports, self.totals.calls, strict=True):
            for name in ("collectives", "kernels", "fallbacks", "declined", "repeated_work", "moved_weights"):
                getattr(step, name).extend(getattr(report, name) * calls)
        return step

    @property
    def context_axes(self) -> list[str]:
        """Those that split the sequence. With a batch of one, that may be all that have a role."""
        used = {
            *self.scenario.context_parallel,
            *(axis for graph in self.graphs for axis in graph.context_axes),
        }
        return [axis for axis in self.scenario.token_axes if axis in used]

    @property
    def time(self) -> Time:
        return self.totals.time


def explain(
    scenario: Scenario,
    hardware: Hardware = HARDWARE["h100"],
    *,
    loss_only: bool = False,
    every_layer: bool = False,
    records_all: bool = False,
    options: Options | None = None,
) -> Explanation:
    """`options` default to what a job on `hardware` would get, as far as that is known without measuring."""
    options = options or Options(kernels="triton" if hardware.is_gpu else "torch")
    unmeasured = replace(options, codegen="eager", transport="process_group")
    with (
        quietly(),
        collecting_rarely(),
        fake_mesh(scenario.mesh) as mesh,
        torch.set_grad_enabled(not scenario.inference),
    ):
        loaded = load(scenario, mesh=mesh)
        model, origins, scenario = loaded.model, origins_of(loaded), _as_used(scenario, loaded)

        def run() -> _DryRun:
            calls, result = dry_run(
                model, inputs, unmeasured, hardware.machine, loss_only=loss_only, records_all=records_all
            )
            return _DryRun(
                calls, loss_in(result) is not None, totals_of(calls, options.codegen == "inductor")
            )

        try:
            if is_sharded(model):
                scenario = _with_own_roles(scenario, model)
            else:
                shard_model(loaded, mesh, scenario)
            inputs = split_batch(loaded.inputs, mesh, scenario)
            shortening = None if every_layer else find_shortening(model)
            shortened = shortening and _run_shortened(model, shortening, run)
            calls, has_loss, totals, shortening = shortened or run()
        except Exception as error:
            raise _one_line(error, scenario) from error
        if loss_only and not has_loss:
            raise ShardingError(f"{scenario.model} returns no loss here. Leave out --loss-only.")
        if not calls:
            raise ShardingError(f"Nothing of {scenario.model} was compiled. Check that its forward runs ops.")
        return Explanation(
            scenario,
            hardware,
            has_loss,
            {axis.name: axis.ranks for axis in axes_of(mesh)},
            stored_plan(model),
            weights_of(model, origins),
            estimate_memory(model, inputs, totals.use),
            totals,
            list(dict.fromkeys(calls)),
            shortening,
        )


class _DryRun(NamedTuple):
    calls: list[Graph]
    has_loss: bool
    totals: StepTotals
    shortening: Shortening | None = None


def _run_shortened(model: nn.Module, shortening: Shortening, run: Callable[[], _DryRun]) -> _DryRun | None:
    """Compiles one more period at a time, until two depths can be extrapolated. None if no two can."""
    last = None
    for skipped in range(shortening.skipped, max(0, shortening.skipped - MAX_DEPTHS), -1):
        deeper = shortening._replace(skipped=skipped)
        try:
            with deeper.applied_to(model):
                this = run()
        except Exception:  # if the shortening is not at fault, the full model raises it again
            return None
        if last and (totals := extrapolate(last.totals, this.totals, skipped + 1)):
            return this._replace(totals=totals, shortening=deeper)
        last = this
    return None


def _as_used(scenario: Scenario, loaded: LoadedModel) -> Scenario:
    """With the sizes of the real inputs, which a function may have made itself. An image has no length."""
    inputs = tree_leaves(loaded.inputs)
    shape = next((x.shape for x in inputs if isinstance(x, torch.Tensor) and x.ndim), torch.Size())
    dtypes = Counter(str(p.dtype).removeprefix("torch.") for p in loaded.model.parameters())
    return replace(
        scenario,
        batch=shape[0] if shape else None,
        length=shape[1] if len(shape) in (2, 3) else None,
        dtype=max(dtypes, key=dtypes.__getitem__, default=scenario.dtype),
    )


def _with_own_roles(scenario: Scenario, model: nn.Module) -> Scenario:
    """Those that a function has given its model, by calling `parallelize` itself."""
    roles = roles_of(model) or NO_ROLES
    names: dict[str, Any] = {
        role: tuple(name for name in getattr(roles, role) if name in scenario.mesh) for role in ROLES
    }
    own = replace(scenario, **names)
    if any(scenario.roles) and scenario.roles != own.roles:
        raise ShardingError(
            f"{scenario.model} returns a sharded model, whose roles ({own.roles}) the flags cannot change. "
            "Leave them out, or return (model, inputs, plan) instead."
        )
    return own


def _one_line(error: BaseException, scenario: Scenario) -> ShardingError:
    error = root_cause(error)
    if needs_values(error) or needs_values(error.__cause__):
        place = error_location(error, scenario) or error_location(error.__cause__ or error, scenario)
        return ShardingError(
            f"{scenario.model} branches on the value of a tensor{place}, "
            "and explain has no values. Run it with the option `dump` instead."
        )
    if isinstance(error, ShardingError):
        return ShardingError(str(error))
    return ShardingError(f"Cannot compile {scenario.model}: {error_summary(error, scenario)}")
