"""Sets peer memory up for a mesh, checks it against the process group, and remembers the result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcompile import compat
from tpcompile.errors import ShardingError
from tpcompile.runtime.context import group_context

from . import collectives
from .agreement import CHECK_SECONDS, Unavailable, require_equal, together
from .channel import Channel
from .kernel_group import check_kernels, reserve


class Obstacles(NamedTuple):
    """Why a group cannot use peer memory, or None where it can. All its ranks have the same reasons."""

    native: str | None  # through the channel, on CPUs
    kernels: str | None  # from inside Triton kernels


def connect(mesh: DeviceMesh) -> None:
    """Lets graphs compiled from now on use peer memory on `mesh`. All its ranks call this together."""
    for group in mesh.get_all_groups():
        connect_group(group, mesh.device_type)


def connect_group(group: dist.ProcessGroup, device_type: str) -> None:
    if group.size() > 1 and not is_connected(group.group_name):
        with compat.on_real_tensors(), torch.device("cpu"):
            group_context(group.group_name).fallback_reasons = _connect(group, device_type)


def reconnect(group_name: str) -> Channel:
    """For a graph that has outlived `destroy_process_group`, and now runs on a new group of the same name."""
    connect_group(compat.process_group_named(group_name), "cpu")
    if (channel := group_context(group_name).channel) is None:
        raise ShardingError(
            "This graph was compiled for an earlier process group, and the present one has no shared memory. "
            "Call torch.compiler.reset() after destroy_process_group()."
        )
    return channel


def is_connected(group_name: str) -> bool:
    """Whether the set-up has been tried, with whatever result."""
    return group_context(group_name).fallback_reasons is not None


def obstacles_to_peer_memory(group_name: str, device_type: str = "cpu") -> Obstacles:
    """Does not communicate. Before the set-up, it gives only the reasons that are certain."""
    if reasons := group_context(group_name).fallback_reasons:
        return reasons
    if dist.get_backend(compat.process_group_named(group_name)) == "fake":
        return Obstacles(*["the process group is a fake one"] * 2)
    only_kernels = f"on {device_type} devices only Triton kernels use peer memory"
    return Obstacles(None if device_type == "cpu" else only_kernels, None)


def _connect(group: dist.ProcessGroup, device_type: str) -> Obstacles:
    if (certain := obstacles_to_peer_memory(group.group_name, device_type)).kernels:
        return certain
    if device_type == "cpu":
        # The interpreted kernels run only when asked for by name, so they are not checked at every start.
        native = _failure_of(_open_channel, group)
        return Obstacles(native, native or _failure_of(reserve, group, torch.device("cpu")))
    device = torch.device(device_type, torch.get_device_module(device_type).current_device())
    if kernels := _failure_of(reserve, group, device) or _failure_of(check_kernels, group):
        group_context(group.group_name).kernel_memory = None
    return Obstacles(kernels or certain.native, kernels)


def _failure_of(step: Callable[..., None], *arguments: Any) -> str | None:
    try:
        step(*arguments)
    except Unavailable as reason:
        return str(reason)
    return None


def _open_channel(group: dist.ProcessGroup) -> None:
    context = group_context(group.group_name)
    context.channel = Channel(group, lambda: CHECK_SECONDS)
    try:
        _self_check(group)
    except BaseException:
        context.channel = None
        raise
    context.channel.timeout = compat.timeout_of(group, torch.device("cpu"))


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
    expected = _run(compat.collectives, calls)
    names = [function for function, *_ in calls]
    together(group, lambda: require_equal(zip(names, _run(collectives, calls), expected, strict=True)))


def _run(transport: Any, calls: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    in_flight = [getattr(transport, function)(*arguments) for function, *arguments in calls]
    return list(map(transport.wait_tensor, in_flight))
