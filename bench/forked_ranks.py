"""Runs a function on CPU ranks that share peer buffers. Forking spares each rank the imports."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpcompile.tools.local_ranks import run_processes
from tpcompile_kernels.collective import Peers


def shared_zeros(size: int) -> Tensor:
    """Bytes that stay shared across a fork, and that have no name to leave behind."""
    return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)


def run_ranks(ranks: int, buffer_bytes: int, body: Callable[[Peers], Any], **options: Any) -> list[Any]:
    """What `body` returns on each rank. `options` go to `Peers`. The first rank to raise ends them all."""
    buffers = [shared_zeros(buffer_bytes) for _ in range(ranks)]

    def run_rank(rank: int) -> Any:
        torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
        return body(Peers(rank, buffers, **options))

    return run_processes(run_rank, ranks, "fork")
