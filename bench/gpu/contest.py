"""Checks our version of a computation against fp64, then times it beside its peers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from tpcompile_kernels.tuning.timing import Timing, time_interleaved
from tpcompile_kernels.tuning.worker import Outcome, first_line

Computation = Callable[[], Sequence[Tensor]]

OURS = "tpcompile"
ALLOWED_ERROR_RATIO = 2


@dataclass(frozen=True)
class Contest:
    ours: Computation
    exact: Computation
    peers: Mapping[str, Computation]  # the first that runs sets the allowed error
    flops: int = 0
    moved_bytes: int = 0
    notes: Callable[[], dict[str, Any]] = field(default=dict)  # called after everything has run once


def hold(contest: Contest) -> Outcome:
    exact = contest.exact()
    device = exact[0].device
    results = contest.ours()
    repeatable = all(map(torch.equal, results, contest.ours()))
    errors = {OURS: _relative_errors(results, exact)}
    unavailable = {}
    for name, peer in contest.peers.items():
        try:
            errors[name] = _relative_errors(peer(), exact)
        except RuntimeError as error:
            unavailable[name] = first_line(error)
    peers = {name: peer for name, peer in contest.peers.items() if name in errors}
    if not peers:
        raise RuntimeError(f"no peer can run this case: {unavailable}")

    baseline = next(iter(peers))
    outcome = {"status": "ok", "errors": errors, "unavailable": unavailable, **contest.notes()}
    pairs = zip(errors[OURS], errors[baseline], strict=True)
    if not all(ours is not None and ours <= ALLOWED_ERROR_RATIO * (theirs or 0) for ours, theirs in pairs):
        outcome |= {"status": "wrong", "reason": f"more than twice the error of {baseline}"}
    elif not repeatable:
        outcome |= {"status": "wrong", "reason": "two runs gave different bits"}
    else:
        timings = time_interleaved({OURS: contest.ours, **peers}, device)
        if device.type == "cuda":  # the interpreter's times say nothing about speed
            outcome |= speeds(timings, contest.flops, contest.moved_bytes)
    return outcome


def speeds(timings: Mapping[str, Timing], flops: int, moved_bytes: int) -> dict[str, Any]:
    best_peer = min(timings.keys() - {OURS}, key=lambda name: timings[name].median_us)
    return {
        "best_peer": best_peer,
        "speedup": timings[best_peer].median_us / timings[OURS].median_us,
        "timings": {name: rates(timing, flops, moved_bytes) for name, timing in timings.items()},
    }


def rates(timing: Timing, flops: int = 0, moved_bytes: int = 0) -> dict[str, Any]:
    work = {"tflop_per_s": flops / 1e6, "gb_per_s": moved_bytes / 1e3}
    return asdict(timing) | {unit: amount / timing.median_us for unit, amount in work.items() if amount}


def _relative_errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float | None]:
    """In the 2-norm. None stands for NaN and infinity, which JSON lacks."""
    pairs = zip(results, exact, strict=True)
    errors = [((result.double() - wanted).norm() / wanted.norm()).item() for result, wanted in pairs]
    return [error if math.isfinite(error) else None for error in errors]


def in_fp64(*tensors: Tensor) -> list[Tensor]:
    return [tensor.double() for tensor in tensors]


def compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """Inductor's version on a GPU. The CPU mode only traces, and so needs no time for a C++ compiler."""
    return torch.compile(
        function, backend="inductor" if device == "cuda" else "aot_eager", dynamic=False, fullgraph=True
    )
