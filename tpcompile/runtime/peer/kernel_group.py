"""Gives a process group the peer memory through which Triton kernels communicate, and checks that."""

import contextlib
import functools
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from tpcompile import compat
from tpcompile.runtime.context import PROCESS, group_context

from .agreement import CHECK_SECONDS, Unavailable, require_equal, together
from .memory import PeerMemory, allocate

if TYPE_CHECKING:
    from tpcompile_kernels.collective import Peers

# On a GPU, one round then takes 8,192 tokens of width 4,096 in bf16.
BUFFER_BYTES = {"cuda": 129 << 20, "cpu": 1 << 20}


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
    trial = collective.Peers(
        peers.rank, peers.buffers, CHECK_SECONDS, collective.Interconnect(**link), fatal=False
    )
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
