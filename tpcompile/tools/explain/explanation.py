"""Runs the passes for a setting, and gathers what they did."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from tpcompile.api.options import Options
from tpcompile.api.plan import Plan
from tpcompile.api.report import Report, Reports
from tpcompile.compat.dry_run import needs_values
from tpcompile.compat.dtensors import shard_of
from tpcompile.errors import ShardingError
from tpcompile.runtime.mesh import axes_of
from tpcompile.tools.loading import load
from tpcompile.tools.loading.calling import is_sharded, loss_in, shard_model, split_batch
from tpcompile.tools.loading.loader import place_of, summary
from tpcompile.tools.setting import Setting

from .dry_run import Graph, fake_mesh, rehearse
from .facts import as_used, origins_of, stored_plan
from .hardware import HARDWARE, Hardware
from .memory import Memory, estimate_memory
from .stacks import Repeats, find_repeats
from .tally import Tally, Time, extended, tally_of

MOST_DEPTHS = 4


class Weight(NamedTuple):
    name: str
    elements: int
    bytes: int
    held: int  # bytes, by the first rank
    origin: str  # what decided how it is stored


@dataclass
class Explanation:
    setting: Setting  # with the batch, length and dtype that were used
    hardware: Hardware
    has_loss: bool
    axes: Mapping[str, tuple[int, ...]]  # the ranks along each, through the first
    plan: Plan
    weights: list[Weight]
    memory: Memory
    tally: Tally
    graphs: list[Graph]
    repeats: Repeats | None  # if `graphs` are of a shortened model. All else is of the whole one.

    @property
    def reports(self) -> Reports:
        return Reports(self.tally.reports)

    @property
    def step(self) -> Report:
        """Everything that one step runs."""
        whole = Report()
        for report, calls in zip(self.tally.reports, self.tally.calls, strict=True):
            for name in ("collectives", "kernels", "fallbacks", "declined"):
                getattr(whole, name).extend(getattr(report, name) * calls)
        return whole

    @property
    def time(self) -> Time:
        return self.tally.time


def explain(
    setting: Setting,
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
        _quietly(),
        fake_mesh(setting.mesh) as mesh,
        hardware.assumed(),
        torch.set_grad_enabled(not setting.inference),
    ):
        loaded = load(setting, mesh=mesh)
        model, origins, setting = loaded.model, origins_of(loaded), as_used(setting, loaded)

        def run() -> _Run:
            calls, result = rehearse(model, inputs, unmeasured, loss_only=loss_only, records_all=records_all)
            return _Run(calls, loss_in(result) is not None, tally_of(calls, options.codegen == "inductor"))

        try:
            if not is_sharded(model):
                shard_model(loaded, mesh, setting)
            inputs = split_batch((loaded.args, loaded.kwargs), mesh, setting)
            repeats = None if every_layer else find_repeats(model)
            calls, has_loss, tally, repeats = (repeats and _run_shortened(model, repeats, run)) or run()
        except Exception as error:
            raise _one_line(error, setting) from error
        if loss_only and not has_loss:
            raise ShardingError(f"{setting.model} returns no loss here. Leave out --loss-only.")
        if not calls:
            raise ShardingError(f"Nothing of {setting.model} was compiled. Check that its forward runs ops.")
        return Explanation(
            setting,
            hardware,
            has_loss,
            {axis.name: axis.ranks for axis in axes_of(mesh)},
            stored_plan(model),
            [_weight(name, parameter, origins[name]) for name, parameter in model.named_parameters()],
            estimate_memory(model, inputs, tally.use),
            tally,
            list(dict.fromkeys(calls)),
            repeats,
        )


class _Run(NamedTuple):
    calls: list[Graph]
    has_loss: bool
    tally: Tally
    repeats: Repeats | None = None


def _run_shortened(model: nn.Module, repeats: Repeats, run: Callable[[], _Run]) -> _Run | None:
    """Compiles ever deeper models, until one only adds to the last. None if the model needs every layer."""
    last = None
    for skipped in range(repeats.skipped, max(0, repeats.skipped - MOST_DEPTHS), -1):
        deeper = repeats._replace(skipped=skipped)
        try:
            with deeper.shortened(model):
                this = run()
        except Exception:  # if it is no fault of the shortening, it comes again
            return None
        if last and (tally := extended(last.tally, this.tally, skipped + 1)):
            return this._replace(tally=tally, repeats=deeper)
        last = this
    return None


def _weight(name: str, parameter: nn.Parameter, origin: str) -> Weight:
    size = parameter.element_size()
    return Weight(
        name, parameter.numel(), parameter.numel() * size, shard_of(parameter).numel() * size, origin
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs a traceback for errors that it then raises. And tracing makes millions of objects that
    stay, which the collector would scan again and again."""
    thresholds, level = gc.get_threshold(), logging.root.manager.disable
    gc.set_threshold(200_000, 20, 100)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        gc.set_threshold(*thresholds)
        logging.disable(level)


def _one_line(error: BaseException, setting: Setting) -> ShardingError:
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    if needs_values(error) or needs_values(error.__cause__):
        place = place_of(error, setting) or place_of(error.__cause__ or error, setting)
        return ShardingError(
            f"{setting.model} branches on the value of a tensor{place}, "
            "and explain has no values. Run it with the option `dump` instead."
        )
    if isinstance(error, ShardingError):
        return ShardingError(str(error))
    return ShardingError(f"Cannot compile {setting.model}: {summary(error, setting)}")
