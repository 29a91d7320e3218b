"""Runs a function on CPU ranks that share peer buffers. Forking spares each rank the imports."""

import mmap
import multiprocessing
import pickle
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import Tensor

from tpcompile_kernels.collective import Peers

_PATIENCE = 300  # seconds in which some rank must finish


def shared_zeros(size: int) -> Tensor:
    """Bytes that stay shared across a fork, and that have no name to leave behind."""
    return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)


def _serve(body: Callable[[Peers], Any], peers: Peers, connection: Connection) -> None:
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
    try:
        connection.send_bytes(pickle.dumps((body(peers), None)))
    except BaseException:
        connection.send_bytes(pickle.dumps((None, traceback.format_exc())))


def run_ranks(ranks: int, buffer_bytes: int, body: Callable[[Peers], Any], **options: Any) -> list[Any]:
    """What `body` returns on each rank. `options` go to `Peers`. The first rank to raise ends them all."""
    context = multiprocessing.get_context("fork")
    buffers = [shared_zeros(buffer_bytes) for _ in range(ranks)]
    processes, pending, results = [], {}, [None] * ranks
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(body, Peers(rank, buffers, **options), theirs))
            process.start()
            theirs.close()
            processes.append(process)
            pending[ours] = rank
        while pending:
            ready = wait(list(pending), _PATIENCE)
            if not ready:
                raise TimeoutError(f"ranks {sorted(pending.values())} did not finish")
            for connection in [each for each in pending if each in ready]:
                rank = pending.pop(connection)
                results[rank], error = pickle.loads(connection.recv_bytes())
                if error is not None:
                    raise RuntimeError(f"rank {rank} raised:\n{error}")
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
