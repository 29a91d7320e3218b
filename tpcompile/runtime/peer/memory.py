"""Peer memory: a buffer of bytes for each rank of a process group, which all its ranks map."""

import mmap
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, BinaryIO

import torch
import torch.distributed as dist

from tpcompile.compat.groups import symmetric_memory

from ..context import PROCESS
from .agreement import CHECK_SECONDS, Unavailable, gathered, together


class PeerMemory:
    """`buffers[i]` is the uint8 tensor of the group's rank `i`. They are valid while this object lives."""

    def __init__(self, buffers: Sequence[torch.Tensor], rank: int) -> None:
        self.buffers, self.rank = list(buffers), rank

    def has_left(self, rank: int) -> bool:
        """Whether that rank is known to have exited or failed."""
        return False


def allocate(group: dist.ProcessGroup, device: torch.device, size: int) -> PeerMemory:
    """`size` zero bytes for each rank. All ranks call this, and all succeed or all raise `Unavailable`."""
    return SharedMemory(group, size) if device.type == "cpu" else SymmetricMemory(group, device, size)


class SharedMemory(PeerMemory):
    """Anonymous files, which end with their last mapping. Only their user can reach them, through /proc."""

    def __init__(self, group: dist.ProcessGroup, size: int) -> None:
        self._file, address = together(group, lambda: _create(size))
        self._addresses = gathered(group, address)
        owners = zip(self._addresses, dist.get_process_group_ranks(group), strict=True)
        try:
            buffers = together(group, lambda: [_map(address, size, owner) for address, owner in owners])
        except Unavailable:
            self.leave()
            raise
        super().__init__(buffers, group.rank())

    def leave(self) -> None:
        """Tells the peers not to wait for this rank, as its death would. The mappings stay."""
        self._file.close()

    def has_left(self, rank: int) -> bool:
        return not self._addresses[rank].is_reachable()


@dataclass(frozen=True)
class _Address:
    path: str
    name: str  # random, since on another host or in another namespace the path may lead to some other file

    def is_reachable(self) -> bool:
        try:
            return self.name in os.readlink(self.path)
        except OSError:
            return False


def _create(size: int) -> tuple[BinaryIO, _Address]:
    if not hasattr(os, "memfd_create"):
        raise Unavailable("shared memory needs Linux")
    name = f"tpcompile-{secrets.token_hex(16)}"
    file = os.fdopen(os.memfd_create(name), "r+b", buffering=0)
    try:
        os.fchmod(file.fileno(), 0o600)
        os.posix_fallocate(file.fileno(), 0, size)  # now, or a lack of memory would be a SIGBUS later
        return file, _Address(f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}", name)
    except OSError as error:
        file.close()
        raise Unavailable(f"{size:,} bytes of shared memory were refused ({error.strerror})") from error


def _map(address: _Address, size: int, owner: int) -> torch.Tensor:
    if not address.is_reachable():
        raise Unavailable(
            f"the memory of rank {owner} is out of reach: it has another host, namespace or user"
        )
    with open(address.path, "r+b", buffering=0) as file:
        mapping = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def require_equal_rendezvous(group: dist.ProcessGroup) -> None:
    """PyTorch numbers each process's rendezvous, and would wait for ever if the ranks' numbers differed."""
    if len(set(gathered(group, PROCESS.rendezvous_count))) > 1:
        raise Unavailable("some of the ranks have set up symmetric memory for more groups than others")


class SymmetricMemory(PeerMemory):
    """GPU memory that PyTorch maps into every rank. Its signal pads are left alone."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, size: int) -> None:
        provider = symmetric_memory()
        # The rendezvous is a collective, so whatever can stop one rank alone comes before it.
        facts = socket.gethostname(), device, _identity_of(device)
        hosts, devices, gpus = zip(*gathered(group, facts), strict=True)
        if len(set(hosts)) > 1:
            raise Unavailable("the ranks are on several hosts")
        require_equal_rendezvous(group)
        together(group, lambda: _require_access(device, devices, gpus))
        self._own = together(group, lambda: _zeroed(provider.empty(size, dtype=torch.uint8, device=device)))
        PROCESS.rendezvous_count += 1
        self._handle = together(group, lambda: _rendezvous(provider, self._own, group))
        ranks = range(group.size())
        buffers = together(group, lambda: [self._handle.get_buffer(i, (size,), torch.uint8) for i in ranks])
        super().__init__(buffers, group.rank())


def _rendezvous(provider: Any, buffer: torch.Tensor, group: dist.ProcessGroup) -> Any:
    """With a short timeout: if the user made a rendezvous on only some ranks, this one would never end."""
    store: Any = group.get_group_store()
    before = store.timeout
    store.set_timeout(timedelta(seconds=CHECK_SECONDS))
    try:
        return provider.rendezvous(buffer, group)
    finally:
        store.set_timeout(before)


def _identity_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _require_access(own: torch.device, devices: Sequence[torch.device], gpus: Sequence[str]) -> None:
    if own.type != "cuda":
        return
    if len(set(zip(devices, gpus, strict=True))) > len(set(devices)):
        raise Unavailable("two ranks number their GPUs alike. Let every rank see all GPUs of its host")
    if len(set(devices)) < len(devices):  # they really share one, which PyTorch takes for the mistake above
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    for other in devices:
        if other != own and not torch.cuda.can_device_access_peer(own, other):
            raise Unavailable(f"{own} has no peer access to {other}")


def _zeroed(buffer: torch.Tensor) -> torch.Tensor:
    buffer.zero_()
    torch.get_device_module(buffer.device).synchronize(buffer.device)  # before any peer can write to it
    return buffer
