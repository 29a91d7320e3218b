"""Sets peer memory up for a mesh, checks it against the process group, and remembers the result."""

import contextlib
import functools
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcompile import compat
from tpcompile.errors import ShardingError

from ..context import PROCESS, group_context
from . import collectives
from .agreement import CHECK_SECONDS, Unavailable, require_equal, together
from .channel import Channel
from .memory import PeerMemory, allocate

if TYPE_CHECKING:
    from tpcompile_kernels.collective import Peers

# On a GPU, one round then takes 8,192 tokens of width 4,096 in bf16.
BUFFER_BYTES = {"cuda": 129 << 20, "cpu": 1 << 20}


class FallbackReasons(NamedTuple):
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


def peer_fallback_reasons(group_name: str, device_type: str = "cpu") -> FallbackReasons:
    """Does not communicate. Before the set-up, it gives only the reasons that are certain."""
    if reasons := group_context(group_name).fallback_reasons:
        return reasons
    if dist.get_backend(compat.process_group_named(group_name)) == "fake":
        return FallbackReasons(*["the process group is a fake one"] * 2)
    only_kernels = f"on {device_type} devices only Triton kernels use peer memory"
    return FallbackReasons(None if device_type == "cpu" else only_kernels, None)


def _connect(group: dist.ProcessGroup, device_type: str) -> FallbackReasons:
    if (certain := peer_fallback_reasons(group.group_name, device_type)).kernels:
        return certain
    if device_type == "cpu":
        # The interpreted kernels run only when asked for by name, so they are not checked at every start.
        native = _failure_of(_open_channel, group)
        return FallbackReasons(native, native or _failure_of(reserve, group, torch.device("cpu")))
    device = torch.device(device_type, torch.get_device_module(device_type).current_device())
    if kernels := _failure_of(reserve, group, device) or _failure_of(check_kernels, group):
        group_context(group.group_name).kernel_memory = None
    return FallbackReasons(kernels or certain.native, kernels)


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


@dataclass
class KernelMemory:
    memory: PeerMemory
    timeout: Callable[[], float]

    @functools.cached_property
    def peers(self) -> "Peers":
        """Made on first use, since it imports the kernels, which most CPU runs never need."""
        from tpcompile_kernels.collective import peers

        memory = self.memory
        made = peers.Peers(memory.rank, memory.buffers, self.timeout(), has_left=memory.has_left)
        if made.ranks == dist.get_world_size():  # no other group's collective can hold a peer up
            made.spare_multiprocessors = 4
        peers.resolve_groups_with(_find_peers)
        weakref.finalize(self, peers.forget_plans)  # launch plans hold the buffers
        return made


def reserve(group: dist.ProcessGroup, device: torch.device) -> None:
    """All ranks call this together."""
    together(group, lambda: _require_kernels(device))
    memory = allocate(group, device, BUFFER_BYTES[device.type])
    group_context(group.group_name).kernel_memory = KernelMemory(memory, compat.timeout_of(group, device))


def _require_kernels(device: torch.device) -> None:
    if device.type not in BUFFER_BYTES or importlib.util.find_spec("triton") is None:
        raise Unavailable(f"there is no Triton for {device.type} devices")


def _find_peers(name: str) -> "Peers | None":
    context = PROCESS.groups.get(name)
    return context.kernel_memory.peers if context and context.kernel_memory else None


def peers_of(group_name: str) -> "Peers":
    """From now on the kernels can find the group by its name. It does not communicate."""
    reserved = group_context(group_name).kernel_memory
    assert reserved is not None
    return reserved.peers


@contextlib.contextmanager
def on_trial(group: dist.ProcessGroup, **link: int) -> Iterator[str]:
    """Yields a second name for the group, under which a kernel times out soon and the GPU survives."""
    from tpcompile_kernels import collective

    peers, name = together(group, lambda: peers_of(group.group_name)), f"{group.group_name}, on trial"
    trial = collective.Peers(peers.rank, peers.buffers, CHECK_SECONDS, collective.Link(**link), fatal=False)
    trial.spare_multiprocessors = peers.spare_multiprocessors
    collective.register_group(name, trial)
    try:
        yield name
    finally:
        collective.unregister_group(name)


def check_kernels(group: dist.ProcessGroup) -> None:
    """Compares each protocol with the process group, on small integers, whose sums are exact."""
    from tpcompile_kernels import collective

    with on_trial(group, hop_bytes=0) as name:  # so that a small all-reduce takes two shots
        peers, generator = peers_of(group.group_name), torch.Generator().manual_seed(group.rank())
        x = torch.randint(-3, 4, (peers.ranks, 40, 64), generator=generator, device="cpu")
        x, to = x.to(peers.device).float(), (name, peers.ranks, None)
        weight = torch.eye(64, dtype=x.dtype, device=peers.device).flip(0)
        inputs = [torch.empty_like(x) for _ in range(peers.ranks)]
        dist.all_gather(inputs, x, group)
        total, firsts = torch.stack(inputs).sum(0), torch.stack(inputs)[:, 0]

        def results() -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
            yield "all_reduce", collective.all_reduce(x, *to)[0], total
            yield "all_reduce of one row", collective.all_reduce(x[0, 0], *to)[0], total[0, 0]
            products = collective.all_gather_gemm(x[0], [weight], [None], False, *to)[0]
            yield "all_gather_gemm", products[0], firsts.flip(2)
            scattered = collective.gemm_reduce_scatter([x], [weight], *to)[0]
            yield "gemm_reduce_scatter", scattered, total[peers.rank].flip(1)

        # All run before any is compared, or a rank that stopped early would leave its peers waiting.
        together(group, lambda: require_equal(list(results())))
