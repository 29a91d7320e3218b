"""Races our collective kernels against the process group and PyTorch's symmetric memory, on the real links.

All ranks of the group call this together, and get the same result. Tokens fall into a few ranges, and each
range has one winner, so that a graph with a dynamic length needs few guards.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tpcompile_kernels.tuning.timing import GpuClock, Timing, margin_between, take_turns

from . import symmetric
from .agreement import Unavailable, gathered, together
from .connection import on_trial
from .contenders import KERNELS, PROCESS_GROUP, SYMMETRIC, Contender, RacedCollective, contenders

# The tokens at which each range is measured. The last is its limit.
RANGES = ((1, 32), (128, 512), (2048, 4096), (8192, 16384))
ROUNDS = 7
LAUNCH_BOUND_TOKENS = 512  # up to here a graph that is not captured waits for the host
_TENSORS = 12  # how many tensors of the collective's size a race may hold at once
_STAGING_BYTES = 32 << 20  # PyTorch's all-reduce is meant for small tensors, and its memory is never freed


class Result(NamedTuple):
    """For the tokens up to `limit`, and above those of the result before."""

    limit: int
    winner: str
    reason: str


def race(group: dist.ProcessGroup, site: RacedCollective, tokens: int, is_captured: bool) -> list[Result]:
    """One result for each range. `tokens` is the graph's own count, which is measured too."""
    tokens, results, least = max(gathered(group, tokens)), list[Result](), 1
    ranges = [*RANGES, (tokens,)] if tokens > RANGES[-1][-1] else RANGES
    failures: dict[str, str] = {}  # why each contender that failed did so
    for usual in ranges:
        sizes = sorted({*usual, tokens} if least <= tokens <= usual[-1] else usual)
        try:
            timings = {size: _measure(group, site, size, failures) for size in sizes}
            host_counts = not is_captured and sizes[-1] <= LAUNCH_BOUND_TOKENS
            results.append(Result(sizes[-1], *winner_of(timings, host_counts, failures.get(KERNELS))))
        except Unavailable as reason:
            results.append(Result(sizes[-1], PROCESS_GROUP, f"it could not be measured: {reason}"))
        least = sizes[-1] + 1
    return results


def winner_of(
    timings: Mapping[int, Mapping[str, Timing]], host_counts: bool, failure: str | None = None
) -> tuple[str, str]:
    """The winner and the reason. It must beat the process group at every size, by more than the noise."""

    def speedups(name: str) -> Iterator[tuple[float, float]]:
        for each in timings.values():
            own, usual = each[name], each[PROCESS_GROUP]
            yield usual.cost_us(host_counts) / own.cost_us(host_counts), 1 + margin_between(own, usual)

    names = [name for name in (KERNELS, SYMMETRIC) if all(name in each for each in timings.values())]
    worst = {name: min(speedup for speedup, _ in speedups(name)) for name in names}
    clear = [name for name in names if all(speedup >= needed for speedup, needed in speedups(name))]
    figures = [f"{name} measured {speedup:.2f}x of the process group" for name, speedup in worst.items()]
    reason = ", and ".join([*[f"{KERNELS} failed ({failure})"] * bool(failure), *figures])
    winner = max(clear, key=worst.__getitem__, default=PROCESS_GROUP)
    return winner, f"from {min(timings)} to {max(timings)} tokens, {reason}"


def _measure(
    group: dist.ProcessGroup, site: RacedCollective, tokens: int, failures: dict[str, str]
) -> dict[str, Timing]:
    """Checks each contender, and times it on the slowest rank. One that fails is added to `failures`."""
    name, ranks, device = group.group_name, group.size(), torch.device("cuda", torch.cuda.current_device())
    row_bytes = -(-tokens // ranks) * ranks * site.dtype.itemsize
    together(group, lambda: _require_memory(device, _TENSORS * row_bytes * max(site.width, site.features)))
    running = together(group, lambda: contenders(site, tokens, name, ranks, seed=group.rank()))
    wanted = together(group, lambda: [x.clone() for x in running[PROCESS_GROUP](name)])
    if site.kind == "all_reduce" and row_bytes * site.width > _STAGING_BYTES:
        del running[SYMMETRIC]
    for contender in [each for each in running if each != PROCESS_GROUP and each not in failures]:
        try:
            if contender == SYMMETRIC:
                size = _STAGING_BYTES if site.kind == "all_reduce" else 2 * row_bytes * site.width
                symmetric.reserve(group, device, site.kind, size)
            _check(group, site, running[contender], wanted)
        except Unavailable as reason:
            failures[contender] = str(reason)
    calls = {each: functools.partial(run, name) for each, run in running.items() if each not in failures}
    token = torch.zeros(1, dtype=torch.float32, device=device)
    clock = together(group, lambda: GpuClock(device, align=lambda: dist.all_reduce(token, group=group)))
    by_rank = gathered(group, take_turns(calls, clock, ROUNDS))
    slowest = {each: max((own[each] for own in by_rank), key=lambda x: x.median_us) for each in calls}
    host_us = {each: max(own[each].host_us for own in by_rank) for each in calls}
    return {each: replace(x, host_us=host_us[each]) for each, x in slowest.items()}


def _require_memory(device: torch.device, needed: int) -> None:
    """A rank that ran out in the middle of a collective would leave the others waiting."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if needed > torch.cuda.mem_get_info(device)[0] + cached:
        raise Unavailable(f"the race needs {needed / 2**30:.1f} GiB of free memory")


def _check(
    group: dist.ProcessGroup, site: RacedCollective, contender: Contender, wanted: Sequence[Tensor]
) -> None:
    def compare(peers: str) -> Tensor:
        exact, *others = contender(peers)
        is_close = all(torch.allclose(x, y, rtol=2**-6) for x, y in zip(others, wanted[1:], strict=True))
        if not torch.equal(exact, wanted[0]) or not is_close:
            raise Unavailable("its result differed from the process group's")
        return others[-1] if others else exact

    with on_trial(group) as peers:
        result = together(group, lambda: compare(peers))
    if site.has_norm:
        first = result.clone()
        dist.broadcast(first, group=group, group_src=0)
        if not all(gathered(group, torch.equal(first, result))):
            raise Unavailable("the ranks' results differed in their bits")
