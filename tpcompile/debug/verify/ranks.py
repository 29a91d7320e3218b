"""Runs a function on ranks of its own. However that ends, no process outlives it."""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...errors import ShardingError

_PATIENCE = timedelta(minutes=30)  # of a collective
_GRACE = 1.0  # seconds


class RankFailure(Exception):
    """A rank raised something other than a `ShardingError`, or died."""


class _Outcome(NamedTuple):
    kind: str  # "result", "mistake" or "failure"
    value: Any


def has_gpus_for(ranks: int) -> bool:
    return torch.cuda.device_count() >= max(2, ranks)


def run_on_ranks(function: Callable[[str], Any], ranks: int, folder: Path) -> Any:
    """The first rank's result. `function` is given the type of the devices, inside a process group."""
    # A fork need not import torch again, which takes longer than a small trial. CUDA does not survive one.
    can_fork = sys.platform == "linux" and not torch.cuda.device_count()
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    workers: dict[Connection, Any] = {}
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            workers[ours] = context.Process(target=_serve, args=(function, rank, ranks, folder, theirs))
            workers[ours].start()
            theirs.close()
        return _collect(workers)
    finally:
        for worker in (worker for worker in workers.values() if worker.pid):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.kill()
            worker.join()


def _collect(workers: dict[Connection, Any]) -> Any:
    """When one rank ends, its peers' collectives fail too. A death or a mistake is then the cause."""
    waiting, results, failures = {pipe: rank for rank, pipe in enumerate(workers)}, {}, list[str]()
    while waiting and (ready := multiprocessing.connection.wait(waiting, _GRACE if failures else None)):
        for pipe in [pipe for pipe in waiting if pipe in ready]:
            rank = waiting.pop(pipe)
            try:
                outcome = pipe.recv()
            except (EOFError, OSError):
                raise RankFailure(f"Rank {rank} {_end_of(workers[pipe])}.") from None
            if outcome.kind == "mistake":
                raise ShardingError(outcome.value)
            if outcome.kind == "failure":
                failures.append(f"Rank {rank} failed:\n{outcome.value}")
            results[rank] = outcome.value
    if failures:
        raise RankFailure(failures[0])
    return results[0]


def _end_of(worker: Any) -> str:
    worker.join(_GRACE)
    if worker.exitcode == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory. Try fewer --layers"
    if worker.exitcode is not None and worker.exitcode < 0:
        return f"died of a signal ({signal.strsignal(-worker.exitcode)})"
    return f"exited with status {worker.exitcode}"


def _serve(function: Callable[[str], Any], rank: int, ranks: int, folder: Path, pipe: Connection) -> None:
    os.setsid()  # Ctrl-C then reaches only the parent, and this rank's own children end with it
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    logging.disable(logging.WARNING)  # every rank would repeat torch's remarks
    warnings.simplefilter("ignore")
    try:
        outcome = _Outcome("result", function(_join_group(rank, ranks, folder)))
    except ShardingError as error:
        outcome = _Outcome("mistake", str(error))
    except Exception as error:
        outcome = _Outcome("failure", _traceback_of(error))
    sys.stdout.flush()
    pipe.send(outcome)
    threading.Event().wait()  # a peer may still be reading this rank's memory


def _join_group(rank: int, ranks: int, folder: Path) -> str:
    if on_gpus := has_gpus_for(ranks):
        torch.cuda.set_device(rank)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("nccl" if on_gpus else "gloo", None, _PATIENCE, ranks, rank, store)
    return "cuda" if on_gpus else "cpu"


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _traceback_of(error: BaseException) -> str:
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    return "".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip()
