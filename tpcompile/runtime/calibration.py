"""Measures a mesh for the cost model, at a time when all of its ranks are together."""

import statistics
import time
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.compiler.cost.machine import NCCL_LOAD, Device, Figures, Line, Link, gloo, remember, route_of

from .mesh import axes_of

SECONDS_PER_AXIS = 0.15
LEAST_ROUNDS, MOST_ROUNDS = 2, 12
# A link counts as idle time only beyond this multiple of the time that it keeps the cores busy.
NOISE = 2.5

_measured: weakref.WeakKeyDictionary[dist.ProcessGroup, set[frozenset[str]]] = weakref.WeakKeyDictionary()


def calibrate(mesh: DeviceMesh) -> None:
    """Every rank of `mesh` must call this. It measures once per set of process groups."""
    groups = mesh.get_all_groups()
    if mesh.size() == 1 or dist.get_backend(groups[0]) == "fake" or not _is_first_time(groups):
        return
    device = torch.device(mesh.device_type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # Links first: after a product, idle threads may spin, and would count as the link's work.
        times = [seconds for group in groups for seconds in _time_link(group, device)]
        chip = _time_device(device)
    # The slowest rank sets the pace.
    shared = torch.tensor([*chip, *times], dtype=torch.float32, device=device)
    for group in groups:
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    per_flop_16, per_flop_32, per_byte, launch, *times = shared.tolist()
    links = {
        route_of(a): _link(device, launch, *times[4 * i : 4 * i + 4]) for i, a in enumerate(axes_of(mesh))
    }
    remember(
        Figures("the calibration", Device(1 / per_flop_16, 1 / per_flop_32, 1 / per_byte, launch), links)
    )


def assume(mesh: DeviceMesh, origin: str, device: Device, link: Link) -> None:
    """Has the cost model take these figures for `mesh`. Every rank must pass the same."""
    _is_first_time(mesh.get_all_groups())  # so that no calibration replaces them
    remember(Figures(origin, device, {route_of(axis): link for axis in axes_of(mesh)}))


def _is_first_time(groups: list[dist.ProcessGroup]) -> bool:
    names, seen = frozenset(group.group_name for group in groups), _measured.setdefault(groups[0], set())
    is_new = names not in seen
    seen.add(names)
    return is_new


def _payload(device: torch.device) -> int:
    """In bytes. Enough to outlast a link's latency, and the burst that a traffic shaper lets through."""
    return 1 << 20 if device.type == "cpu" else 32 << 20


def _clock(action: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """The time that passes, and the time for which this process has a core."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    wall, busy = time.perf_counter(), time.process_time()
    action()
    synchronize()
    return time.perf_counter() - wall, time.process_time() - busy


def _time_device(device: torch.device) -> list[float]:
    """Medians, while all ranks compute: they may share caches and cores. Time off the core does not count."""

    def typical(action: Callable[[], object], repeats: int = 1) -> float:
        clocks = (_clock(lambda: [action() for _ in range(repeats)], device) for _ in range(9))
        return statistics.median(min(c) if device.type == "cpu" else c[0] for c in clocks) / repeats

    def per_flop(dtype: torch.dtype) -> float:
        side = 512 if device.type == "cpu" else 4096
        x = torch.ones(side, side, dtype=dtype, device=device)
        return typical(lambda: x @ x) / (2 * side**3)

    source = torch.ones(16 * _payload(device), dtype=torch.uint8, device=device)
    target, tiny = torch.empty_like(source), torch.ones(8, 8, device=device)
    single = per_flop(torch.float32)
    half = single if device.type == "cpu" else per_flop(torch.float16)  # many CPUs only emulate 16 bits
    per_byte = typical(lambda: target.copy_(source)) / (2 * source.numel())
    return [half, single, per_byte, typical(lambda: tiny @ tiny, repeats=16)]


def _time_link(group: dist.ProcessGroup, device: torch.device) -> Sequence[float]:
    """The passing and the busy time of a tiny all-reduce, and of a large one. Noise only adds to them."""
    spent, large = torch.zeros(1, device=device), torch.zeros(_payload(device) // 4, device=device)
    dist.all_reduce(large, group=group)  # connects, waits for the last rank, and uses up any burst
    began, rounds = time.perf_counter(), []
    for round_ in range(1, MOST_ROUNDS + 1):
        long = _clock(lambda: dist.all_reduce(large, group=group), device)
        spent.fill_(time.perf_counter() - began)
        short = _clock(lambda: dist.all_reduce(spent, dist.ReduceOp.MAX, group), device)
        rounds.append((*short, *long))
        if round_ >= LEAST_ROUNDS and spent.item() > SECONDS_PER_AXIS:  # so all ranks stop together
            break
    short_wall, short_busy, long_wall, long_busy = map(min, zip(*rounds, strict=True))
    if long_wall >= NOISE * long_busy:  # a shaped link is quicker after a pause than it is when kept busy
        long_wall = statistics.median(each[2] for each in rounds)
    return short_wall, short_busy, long_wall, long_busy


def _link(
    device: torch.device, launch: float, short: float, short_busy: float, long: float, busy: float
) -> Link:
    transfer = max(long - short, long / 2)
    line = Line(short, _payload(device) / transfer)
    if device.type != "cpu":
        half = Line(short, 2 * line.bandwidth)
        return Link(line, half, half, launch, NCCL_LOAD)
    if long < NOISE * busy:
        return gloo(line, launch=short, load=1.0)
    return gloo(line, launch=min(short, short_busy), load=max(busy - short_busy, 0.0) / transfer)
