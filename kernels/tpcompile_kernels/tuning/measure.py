"""Measures one workload: finds its fastest correct tiles, then times it against Inductor."""

import contextlib
import fcntl
import functools
import gc
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..runtime import Gpu, Runner, gpu_at, runner_for
from ..runtime.recording import record
from ..runtime.table import TileFields, Tiles
from ..workload import Workload
from .choices import WithTiles, precompile, usable_cores
from .comparison import INDUCTOR, UNRIVALLED, Computation, Reference, compare_with_baselines, compiled, step
from .timing import Timer, Timing, time_interleaved
from .worker import Outcome, first_line


def measure(
    workload: Workload,
    device: torch.device,
    timer: Timer | None,
    settled: Tiles,
    *,
    sweep: bool = True,
    all_baselines: bool = False,
    runner: Runner | None = None,
) -> Outcome:
    """The `settled` tiles are not tuned again. The status is "ok", or "wrong" with a `reason`."""
    start_afresh(device)
    trial = _Trial(workload, device, runner or runner_for(device))
    tiles, swept = _sweep(trial, settled, timer) if sweep else (dict(settled), {})
    fault, offered = trial.check(tiles)
    taken = {key: tiles[key] for key in offered if key in tiles}
    found: Outcome = {"reference": trial.reference.name, "tiles": taken, "swept": swept}
    if fault is None:
        ours = trial.planned(tiles)
        fault = trial.reference.fault(ours)
    if fault is not None:
        return {"status": "wrong", "reason": fault, **found}
    if not workload.has_a_rival:
        found[UNRIVALLED] = True
        if not all_baselines:
            return {"status": "ok", **found}
    forwards = {INDUCTOR: compiled(workload.plain, device)}
    if all_baselines:
        forwards |= {"eager": workload.plain, **workload.baselines()}
    baselines = {name: step(forward, trial.inputs, trial.grads) for name, forward in forwards.items()}
    outcome = compare_with_baselines(ours, baselines, trial.reference, timer) | found
    if timer is not None:
        outcome["call_us"] = _call_costs(device, workload.training, timer)
    return outcome


def start_afresh(device: torch.device) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()  # past its limit of recompiles, Dynamo would stop compiling the baselines
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        gc.collect()
        torch.cuda.empty_cache()


class _Trial:
    def __init__(self, workload: Workload, device: torch.device, runner: Runner) -> None:
        self.workload, self.runner = workload, runner
        self.inputs = workload.inputs(device)
        results = step(workload.plain, self.inputs, [])() if workload.training else []
        self.grads = [torch.randn_like(result) for result in results]
        self.reference = Reference.of_step(workload.plain, self.inputs, self.grads, workload.torch_dtype)

    def fused(self, runner: Runner) -> Computation:
        return torch.no_grad()(lambda: self.workload.fused(runner, self.inputs, self.grads))

    def planned(self, tiles: Tiles) -> Computation:
        """As a compiled graph runs it: through a launch plan, on a GPU."""
        count, tensors, plan = len(self.inputs), [*self.inputs, *self.grads], None

        def launcher(runner: Runner, *given: Tensor) -> Sequence[Tensor]:
            return self.workload.fused(WithTiles(runner, tiles), given[:count], given[count:])

        if isinstance(self.runner, Gpu):
            with torch.no_grad():
                _, plan = record(self.runner, launcher, tensors)
        detached = [tensor.detach() for tensor in tensors]
        return functools.partial(plan or functools.partial(launcher, self.runner), *detached)

    def check(self, tiles: Tiles) -> tuple[str | None, dict[str, list[TileFields]]]:
        """The fault with `tiles`, if any, and the choices that were offered."""
        with_tiles = WithTiles(self.runner, tiles)
        try:
            with _new_tensors_hold_nan():
                return self.reference.fault(self.fused(with_tiles)), with_tiles.offered
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            taken = {key: tiles.get(key, candidates[0]) for key, candidates in with_tiles.offered.items()}
            raise RuntimeError(f"{first_line(error)} (with the tiles {taken})") from error


@contextlib.contextmanager
def _new_tensors_hold_nan() -> Iterator[None]:
    """Otherwise an element that is never written could hold the right result of the candidate before."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def _sweep(
    trial: _Trial, settled: Tiles, timer: Timer | None
) -> tuple[dict[str, TileFields], dict[str, Any]]:
    """Tunes one tile at a time, by the time of the whole workload. Also returns each candidate's outcome."""
    tiles, swept = dict(settled), dict[str, Any]()
    fault, offered = trial.check(tiles)
    while key := next((k for k in offered if k not in swept and tiles.get(k) not in offered[k]), None):
        candidates = offered[key]
        checks = [(fault, offered), *(trial.check(tiles | {key: tile}) for tile in candidates[1:])]
        right = {
            str(index): trial.fused(WithTiles(trial.runner, tiles | {key: tile}))
            for index, tile in enumerate(candidates)
            if checks[index][0] is None
        }
        timings = timer(right, trial.reference.device) if timer is not None and right else {}
        best = int(_clearly_fastest(timings) if timings else next(iter(right), 0))
        swept[key] = [
            {"tile": tile, "fault": checks[index][0]}
            | (asdict(timings[str(index)]) if str(index) in timings else {})
            for index, tile in enumerate(candidates)
        ]
        tiles[key] = candidates[best]
        fault, offered = checks[best]
    return tiles, swept


def _clearly_fastest(timings: dict[str, Timing]) -> str:
    """The first, unless three in four of another's samples beat its median: noise should move no tile."""
    first = next(iter(timings))
    fastest = min(timings, key=lambda name: timings[name].median_us)
    return fastest if timings[fastest].quartiles_us[1] < timings[first].median_us else first


@functools.cache
def _call_costs(device: torch.device, training: bool, timer: Timer) -> dict[str, float]:
    """The host's time to call a compiled function. It includes one launch, which favours Inductor."""
    tensor = torch.ones(8, device=device, requires_grad=training)
    doubled = step(compiled(lambda x: [2 * x], device), [tensor], [tensor.detach()] if training else [])
    return {"compiled_function": timer({"call": doubled}, device)["call"].host_us}


COMPILING_THREADS = 4
MOST_SHRINKING = 8


def measure_on_gpu(workload: Workload, device: torch.device, settled: Tiles, tf32: bool) -> Outcome:
    """Beside a model that leaves too little memory, it takes fewer sequences or tokens, and says so."""
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    precompile([workload], gpu_at(device).target, min(COMPILING_THREADS, usable_cores()))
    rows = "batch" if hasattr(workload, "batch") else "tokens"
    count, factor = getattr(workload, rows), 1
    with _alone_on(device):
        while True:
            try:
                outcome = measure(
                    replace(workload, **{rows: count // factor}), device, time_interleaved, settled
                )
                return outcome | ({"shrunk": factor} if factor > 1 else {})
            except torch.OutOfMemoryError:
                if (factor := 2 * factor) > min(count, MOST_SHRINKING):
                    raise


@contextlib.contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    """Ranks that share a GPU would disturb each other's timings."""
    name = f"tpcompile-tuning-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
    with Path(tempfile.gettempdir(), name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
