"""Sets the tuner up for a graph, and lets the ranks share what they measure, through the store."""

import functools
import hashlib
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from tpcompile.compat import default_store, process_group_named, timeout_of
from tpcompile.compat.cuda_graphs import captures
from tpcompile_kernels.tuning import Tuner
from tpcompile_kernels.workload import Workload

from ..cost.machine import machine_of
from ..cost.ops import items_of, tasks_of
from ..ir.node import info
from ..ir.program import Program, value_of

_STORE_PREFIX = "tpcompile/tuning/"
_SHARE_OF_TIMEOUT = 0.5  # the rest is left for compiling
_NCCL_TIMEOUT = 600.0  # its default, for a graph that has no collective of ours
_HOST_SECONDS_PER_PRODUCT = 15e-6  # assumed: a call of cuBLAS, and one of Inductor's kernels beside it


def tuner_for(device: torch.device, program: Program, upcoming: Callable[[], Iterable[Workload]]) -> Tuner:
    tuner = functools.partial(Tuner, device, upcoming=upcoming, is_launch_bound=is_launch_bound(program))
    if device.type != "cuda" or not dist.is_initialized() or dist.get_backend() == "fake":
        return tuner()
    groups = [process_group_named(group.name) for group in program.mesh.groups.values()]
    timeout = min((timeout_of(group, device)() for group in groups), default=_NCCL_TIMEOUT)
    seconds, is_first = _SHARE_OF_TIMEOUT * timeout, dist.get_rank() == 0
    return tuner(first_proposal, is_agreed=is_proposed, seconds=seconds, shows_progress=is_first)


def is_launch_bound(program: Program) -> bool:
    """Whether, by the cost model, the device would wait for the host. A CUDA graph needs no host."""
    if captures():
        return False
    machine = machine_of(program)
    items = items_of(list(program.graph.nodes), machine)
    launching = _HOST_SECONDS_PER_PRODUCT * sum(item.kind in ("heavy", "start") for item in items)
    return launching > sum(task.seconds for task in tasks_of(items, machine.device))


def shared_name(program: Program) -> str:
    """The same on all ranks for one model and one call site, at any batch and length, static or dynamic."""
    inputs = ((value_of(x), info(x).shard_of) for x in program.graph.find_nodes(op="placeholder"))
    split = ((x, layout) for x, layout in inputs if layout and layout.splits)
    weights = sorted(str(layout.shape) for x, layout in split if x.is_floating_point() and x.ndim == 2)
    starts = ((each, value_of(x).dtype) for x in program.graph.nodes if (each := info(x).collective))
    sites = sorted((each.number, each.kind, each.phase, each.source, str(dtype)) for each, dtype in starts)
    return hashlib.sha256(repr((weights, sites)).encode()).hexdigest()[:16]


def first_proposal(key: str, proposal: str) -> str:
    return default_store().compare_set(_STORE_PREFIX + key, "", proposal).decode()


def is_proposed(key: str) -> bool:
    return default_store().check([_STORE_PREFIX + key])
