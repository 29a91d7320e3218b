"""Sets peer memory up for a mesh, checks it against the process group, and remembers the verdict."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcompile import compat

from . import collectives
from .agreement import CHECK_SECONDS, Unavailable, together
from .channel import Channel
from .kernel_group import check_kernels, release, reserve


class Obstacles(NamedTuple):
    """Why a group cannot use peer memory, or None. All its ranks have the same."""

    native: str | None  # through the channel, on CPUs
    kernels: str | None  # from inside Triton kernels


# A later world reuses the names of groups, but not the objects.
_OBSTACLES: weakref.WeakKeyDictionary[dist.ProcessGroup, Obstacles] = weakref.WeakKeyDictionary()


def connect(mesh: DeviceMesh) -> None:
    """Lets graphs compiled from now on use peer memory on `mesh`. All its ranks call this together."""
    for group in mesh.get_all_groups():
        connect_group(group, mesh.device_type)


def connect_group(group: dist.ProcessGroup, device_type: str) -> None:
    if group.size() > 1 and group not in _OBSTACLES:
        with compat.on_real_tensors(), torch.device("cpu"):
            _OBSTACLES[group] = _connect(group, device_type)


def is_connected(group_name: str) -> bool:
    """Whether the set-up has been tried, with whatever result."""
    return compat.process_group_named(group_name) in _OBSTACLES


def obstacles_to_peer_memory(group_name: str, device_type: str = "cpu") -> Obstacles:
    """Found without communication. Before the set-up, they are only those that are certain."""
    group = compat.process_group_named(group_name)
    return _OBSTACLES.get(group) or _certain_obstacles(group, device_type)


def _certain_obstacles(group: dist.ProcessGroup, device_type: str) -> Obstacles:
    if dist.get_backend(group) == "fake":
        return Obstacles(*["the process group is a fake one"] * 2)
    only_kernels = f"on {device_type} devices only Triton kernels use peer memory"
    return Obstacles(None if device_type == "cpu" else only_kernels, None)


def _connect(group: dist.ProcessGroup, device_type: str) -> Obstacles:
    if (certain := _certain_obstacles(group, device_type)).kernels:
        return certain
    if device_type == "cpu":
        # The interpreted kernels run only when asked for by name, so they are not checked at every start.
        native = _obstacle_to(_open_channel, group)
        return Obstacles(native, native or _obstacle_to(reserve, group, torch.device("cpu")))
    device = torch.device(device_type, torch.get_device_module(device_type).current_device())
    kernels = _obstacle_to(reserve, group, device) or _obstacle_to(check_kernels, group)
    if kernels:
        release(group)
    return Obstacles(kernels or certain.native, kernels)


def _obstacle_to(step: Callable[..., None], *arguments: Any) -> str | None:
    try:
        step(*arguments)
    except Unavailable as obstacle:
        return str(obstacle)
    return None


def _open_channel(group: dist.ProcessGroup) -> None:
    name, timeout = group.group_name, compat.timeout_of(group, torch.device("cpu"))
    collectives.CHANNELS[name] = channel = Channel(group, lambda: CHECK_SECONDS)
    try:
        _self_check(group)
    except BaseException:
        del collectives.CHANNELS[name]
        raise
    channel.timeout = timeout
    weakref.finalize(group, _disconnect, name, weakref.ref(channel))


def _disconnect(name: str, channel: weakref.ref[Channel]) -> None:
    if collectives.CHANNELS.get(name) is channel():
        collectives.CHANNELS.pop(name, None)


def _self_check(group: dist.ProcessGroup) -> None:
    """Each kind of collective, in one frame and in several. Sums of small integers are exact in any order."""
    ranks, me, name = group.size(), group.rank(), group.group_name
    generator = torch.Generator().manual_seed(me)
    large = torch.randint(-999, 999, (ranks, 70_001 // ranks), generator=generator, dtype=torch.float32)
    small = large[:, :9].contiguous()
    incoming, outgoing = [1 + me] * ranks, list(range(1, ranks + 1))
    calls: list[tuple[Any, ...]] = [
        ("all_reduce", small, "max", name),
        ("all_reduce", large, "sum", name),
        ("reduce_scatter_tensor", small, "sum", ranks, name),
        ("all_gather_into_tensor", small, ranks, name),
        ("all_to_all_single", large.flatten()[: sum(outgoing)], incoming, outgoing, name),
    ]
    together(group, functools.partial(_compare, calls, _run(compat.collectives, calls)))


def _run(transport: Any, calls: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    in_flight = [getattr(transport, function)(*arguments) for function, *arguments in calls]
    return list(map(transport.wait_tensor, in_flight))


def _compare(calls: list[tuple[Any, ...]], expected: list[torch.Tensor]) -> None:
    for (function, *_), got, want in zip(calls, _run(collectives, calls), expected, strict=True):
        if not torch.equal(got, want):
            raise Unavailable(
                f"{function} over peer memory differed from the process group's in the self-check"
            )
