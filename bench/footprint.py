"""What this process holds, in the measures that show a leak. Needs Linux with glibc 2.33 or later."""

import ctypes
import functools
import gc
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import tpcompile

# The growth allowed: a fixed amount, and an amount for each step. Resident memory moves with the allocator's
# fragmentation, so a small leak shows only in the exact counts. Other measures may not grow at all.
_ALLOWED = {
    "resident_bytes": (16 << 20, 0),
    "heap_bytes": (256 << 10, 64),
    "python_blocks": (100, 0.25),
    "mappings": (16, 0),
}


class Footprint(NamedTuple):
    resident_bytes: int
    heap_bytes: int  # in use from malloc, as tensors on the CPU are
    device_bytes: int
    python_blocks: int
    mappings: int
    descriptors: int
    threads: int
    graphs: int


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.mallinfo2.restype = _MallocInfo
    return library


def footprint() -> Footprint:
    gc.collect()
    _libc().malloc_trim(0)
    heap = _libc().mallinfo2()
    return Footprint(
        resident_bytes=int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        heap_bytes=heap.uordblks + heap.hblkhd,
        device_bytes=torch.cuda.memory_allocated(),
        python_blocks=sys.getallocatedblocks(),
        mappings=Path("/proc/self/maps").read_text().count("\n"),
        descriptors=len(os.listdir("/proc/self/fd")),
        threads=len(os.listdir("/proc/self/task")),
        graphs=len(tpcompile.reports()),
    )


def leaks(before: Footprint, after: Footprint, steps: int) -> dict[str, int]:
    """By how much each measure grew, of those that grew too much."""
    growth = {name: new - old for name, old, new in zip(Footprint._fields, before, after, strict=True)}
    limits = {name: fixed + steps * each for name, (fixed, each) in _ALLOWED.items()}
    return {name: grown for name, grown in growth.items() if grown > limits.get(name, 0)}
