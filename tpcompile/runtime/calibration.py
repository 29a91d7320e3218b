"""Measures a mesh for the cost model, at a time when all of its ranks are together."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .context import PROCESS, Route, group_context
from .mesh import MeshAxis, axes_of

SECONDS_PER_AXIS = 0.15
LEAST_ROUNDS, MOST_ROUNDS = 2, 12
# The cores count as idle during a collective only if it lasts this many times as long as they are busy.
NOISE = 2.5


class Device(NamedTuple):
    flops_16: float  # per second, in products of 16-bit operands
    flops_32: float
    bandwidth: float  # of its memory, in bytes per second
    launch: float  # the seconds that starting a kernel takes


class MeasuredLink(NamedTuple):
    """An all-reduce along one mesh axis."""

    latency: float
    bandwidth: float  # bytes of the tensor per second
    launch: float  # the seconds for which starting it keeps the host's cores busy
    load: float  # the share of the transfer time for which they are busy


class Measurements(NamedTuple):
    device: Device
    links: Mapping[Route, MeasuredLink]


def route_of(axis: MeshAxis) -> Route:
    return axis.device_type, axis.ranks


def measurements_of(axes: Iterable[MeshAxis]) -> Measurements | None:
    """Those of the first calibrated mesh that has all of `axes`."""
    routes = set(map(route_of, axes))
    return next((known for mesh, known in PROCESS.figures.items() if routes and routes <= mesh), None)


def calibrate(mesh: DeviceMesh) -> None:
    """Every rank of `mesh` must call this. It measures once per set of process groups."""
    groups = mesh.get_all_groups()
    names = frozenset(group.group_name for group in groups)
    calibrated = group_context(groups[0].group_name).calibrated
    if mesh.size() == 1 or dist.get_backend(groups[0]) == "fake" or names in calibrated:
        return
    calibrated.add(names)
    device = torch.device(mesh.device_type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # Links first: after a product, idle threads may spin, and would count as the link's work.
        times = [seconds for group in groups for seconds in _time_link(group, device)]
        device_times = _time_device(device)
    # The slowest rank sets the pace.
    shared = torch.tensor([*device_times, *times], dtype=torch.float32, device=device)
    for group in groups:
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    per_flop_16, per_flop_32, per_byte, launch, *times = shared.tolist()
    links = {route_of(axis): _link(device, *times[4 * i : 4 * i + 4]) for i, axis in enumerate(axes_of(mesh))}
    speeds = Device(1 / per_flop_16, 1 / per_flop_32, 1 / per_byte, launch)
    PROCESS.figures[frozenset(links)] = Measurements(speeds, links)


def _payload(device: torch.device) -> int:
    """In bytes. Enough to outlast a link's latency, and the burst that a traffic shaper lets through."""
    return 1 << 20 if device.type == "cpu" else 32 << 20


def _clock(action: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Wall time and CPU time."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    wall, busy = time.perf_counter(), time.process_time()
    action()
    synchronize()
    return time.perf_counter() - wall, time.process_time() - busy


def _time_device(device: torch.device) -> list[float]:
    """Seconds per FLOP in 16 and 32 bits, per byte and per launch.

    All ranks compute meanwhile, since they may share caches. Time spent waiting for a core does not count.
    """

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


def _time_link(group: dist.ProcessGroup, device: torch.device) -> tuple[float, ...]:
    """Wall and CPU time of a tiny all-reduce, and of a large one. Noise only adds, so the least counts."""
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


def _link(device: torch.device, short: float, short_busy: float, long: float, busy: float) -> MeasuredLink:
    transfer = max(long - short, long / 2)
    bandwidth = _payload(device) / transfer
    if long < NOISE * busy:
        return MeasuredLink(short, bandwidth, launch=short, load=1.0)
    return MeasuredLink(short, bandwidth, min(short, short_busy), max(busy - short_busy, 0.0) / transfer)
