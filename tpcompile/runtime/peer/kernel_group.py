"""Gives a process group the peer memory through which Triton kernels communicate, and checks that."""

import contextlib
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from tpcompile import compat

from .agreement import CHECK_SECONDS, Unavailable, together
from .memory import PeerMemory, allocate

if TYPE_CHECKING:
    from tpcompile_kernels.collective import Peers

# On a GPU, one round then takes 8,192 tokens of width 4,096 in bf16.
BUFFER_BYTES = {"cuda": 129 << 20, "cpu": 1 << 20}


@dataclass
class _Reservation:
    memory: PeerMemory
    timeout: Callable[[], float]
    peers: "Peers | None" = None


_RESERVED: weakref.WeakKeyDictionary[dist.ProcessGroup, _Reservation] = weakref.WeakKeyDictionary()


def reserve(group: dist.ProcessGroup, device: torch.device) -> None:
    """All ranks call this together. It loads no kernels, which most CPU runs never need."""
    together(group, lambda: _require_kernels(device))
    memory = allocate(group, device, BUFFER_BYTES[device.type])
    _RESERVED[group] = _Reservation(memory, compat.timeout_of(group, device))


def release(group: dist.ProcessGroup) -> None:
    if (reserved := _RESERVED.pop(group, None)) and reserved.peers:
        from tpcompile_kernels.collective import unregister_group

        unregister_group(group.group_name)


def _require_kernels(device: torch.device) -> None:
    if device.type not in BUFFER_BYTES or importlib.util.find_spec("triton") is None:
        raise Unavailable(f"there is no Triton for {device.type} devices")


def peers_of(group_name: str) -> "Peers":
    """Lets the kernels find the group by its name. It does not communicate."""
    from tpcompile_kernels import collective

    reserved = _RESERVED[compat.process_group_named(group_name)]
    if reserved.peers is None:
        memory, timeout = reserved.memory, reserved.timeout()
        reserved.peers = collective.Peers(memory.rank, memory.buffers, timeout, has_left=memory.has_left)
        if len(memory.buffers) == dist.get_world_size():  # no other group's collective can hold a peer up
            reserved.peers.spare_multiprocessors = 4
        collective.unregister_group(group_name)  # an earlier world may have used the name
        collective.register_group(group_name, reserved.peers)
    return reserved.peers


@contextlib.contextmanager
def on_trial(group: dist.ProcessGroup, **link: int) -> Iterator[str]:
    """Another name for the group's memory. Under it a kernel soon gives up, and leaves the GPU usable."""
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
    with on_trial(group, hop_bytes=0) as name:  # so that a small all-reduce takes two shots
        _compare_protocols(group, name, peers_of(group.group_name))


def _compare_protocols(group: dist.ProcessGroup, registered: str, peers: "Peers") -> None:
    """With the process group, on small integers, whose sums are exact."""
    from tpcompile_kernels import collective

    place, generator = (registered, peers.ranks), torch.Generator().manual_seed(peers.rank)
    x = (
        torch.randint(-3, 4, (peers.ranks, 40, 64), generator=generator, device="cpu")
        .to(peers.device)
        .float()
    )
    weight = torch.eye(64, dtype=x.dtype, device=peers.device).flip(0)
    terms = [torch.empty_like(x) for _ in range(peers.ranks)]
    dist.all_gather(terms, x, group)
    total, firsts = torch.stack(terms).sum(0), torch.stack(terms)[:, 0]

    def compare() -> None:
        results = {
            "all_reduce": (collective.all_reduce(x, *place, None)[0], total),
            "all_reduce of one row": (collective.all_reduce(x[0, 0], *place, None)[0], total[0, 0]),
            "all_gather_gemm": (
                collective.all_gather_gemm(x[0], [weight], [None], False, *place, None)[0][0],
                firsts.flip(2),
            ),
            "gemm_reduce_scatter": (
                collective.gemm_reduce_scatter([x], [weight], *place, None)[0],
                total[peers.rank].flip(1),
            ),
        }
        for name, (got, want) in results.items():
            if not torch.equal(got, want):
                raise Unavailable(
                    f"{name} over peer memory differed from the process group's in the self-check"
                )

    together(group, compare)
