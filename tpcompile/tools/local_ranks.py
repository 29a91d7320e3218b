"""Runs a function on new ranks on this host. However the run ends, it leaves no process or file behind."""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from tqdm import tqdm

from tpcompile.errors import ShardingError

from .text import root_cause

Result = TypeVar("Result")

MAX_RANKS_PER_GPU = 8  # each has a CUDA context of its own
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_GRACE_SECONDS = 1.0  # for which the other ranks may still report after one has failed
_FATAL_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class RankFailure(RuntimeError):
    """A rank raised something other than a `ShardingError`, or died."""


class RankKilled(RankFailure):
    """By SIGKILL, as when the machine is out of memory."""


class RankPlace(NamedTuple):
    """Where a rank runs. All ranks share the folder, which is deleted when they end."""

    device_type: str
    folder: Path

    def mesh(self, sizes: Mapping[str, int] | None = None) -> DeviceMesh:
        """By default, all ranks on the axis "tp"."""
        sizes = sizes or {"tp": dist.get_world_size()}
        return init_device_mesh(self.device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def device_type_for(ranks: int) -> str:
    return "cuda" if ranks <= MAX_RANKS_PER_GPU * torch.cuda.device_count() else "cpu"


def devices_text(ranks: int, device_type: str) -> str:
    if device_type != "cuda":
        return "the CPU"
    gpus = min(ranks, torch.cuda.device_count())
    return ("one GPU" if gpus == 1 else f"{gpus} GPUs") + ", taking turns" * (gpus < ranks)


def join_group(
    rank: int, ranks: int, device_type: str, store: Path, timeout: timedelta = _COLLECTIVE_TIMEOUT
) -> None:
    """Makes this process a rank of a job on one host. Unlike gloo, NCCL refuses ranks that share a GPU."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    gpus = torch.cuda.device_count() if device_type == "cuda" else 0
    if gpus:
        torch.cuda.set_device(rank % gpus)
    backend = "nccl" if ranks <= gpus else "gloo"
    dist.init_process_group(backend, None, timeout, ranks, rank, dist.FileStore(str(store), ranks))


def run_on_ranks(
    function: Callable[[RankPlace], Result], ranks: int, device_type: str, within: Path | None = None
) -> Result:
    """The first rank's result. `function` runs in a process group, and its folder is made in `within`.

    The caller must not have computed on tensors yet: a fork would wait for OpenMP threads that it lacks.
    """
    # A fork need not import torch again, which takes longer than a small job. CUDA does not survive one.
    method = "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"
    with _unwinding_on_signals(), tempfile.TemporaryDirectory(prefix="tpcompile-", dir=within) as name:
        place = RankPlace(device_type, Path(name).resolve())
        body = functools.partial(_run_in_group, function, place, ranks)
        return run_processes(body, ranks, method, place.folder)[0]


def run_processes(
    body: Callable[[int], Result], ranks: int, method: str, scratch: Path | None = None
) -> list[Result]:
    """`body(rank)` of each rank. The first to fail ends all. If this process dies, they delete `scratch`."""
    context: Any = multiprocessing.get_context(method)
    workers: dict[Connection, Any] = {}
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            workers[ours] = context.Process(target=_serve, args=(body, rank, scratch, theirs))
            workers[ours].start()
            theirs.close()
        return _collect(workers)
    finally:
        started = [worker for worker in workers.values() if worker.pid]
        for worker in started:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.kill()  # in case it has not yet called `setsid`
        for worker in started:
            worker.join()


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turns the signals that would kill the process at once into `SystemExit`, so that it cleans up."""
    may_handle = threading.current_thread() is threading.main_thread()
    numbers = [
        number for number in _FATAL_SIGNALS if may_handle and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _collect(workers: dict[Connection, Any]) -> list[Any]:
    """When one rank ends, its peers' collectives fail too. So a death or a mistake is reported first."""
    waiting, results, failures = {pipe: rank for rank, pipe in enumerate(workers)}, {}, list[RankFailure]()
    while waiting:
        ready = multiprocessing.connection.wait(waiting, _GRACE_SECONDS)
        # A dead rank's pipe stays open while a child of that rank lives.
        ended = [pipe for pipe in waiting if pipe in ready or not workers[pipe].is_alive()]
        if failures and not ended:
            break
        for pipe in ended:
            rank = waiting.pop(pipe)
            try:
                results[rank] = pickle.loads(pipe.recv_bytes() if pipe.poll() else b"")
            except (EOFError, OSError):  # nothing came, or only a part
                raise _death_of(rank, workers[pipe]) from None
            if isinstance(results[rank], ShardingError):
                raise results[rank]
            if isinstance(results[rank], RankFailure):
                failures.append(results[rank])
    if failures:
        raise failures[0]
    return [results[rank] for rank in range(len(workers))]


def _death_of(rank: int, worker: Any) -> RankFailure:
    worker.join(_GRACE_SECONDS)
    if worker.exitcode == -signal.SIGKILL:
        return RankKilled(f"Rank {rank} was killed, perhaps for lack of memory.")
    if worker.exitcode is not None and worker.exitcode < 0:
        return RankFailure(f"Rank {rank} died of a signal ({signal.strsignal(-worker.exitcode)}).")
    return RankFailure(f"Rank {rank} exited with status {worker.exitcode}.")


def _serve(body: Callable[[int], Any], rank: int, scratch: Path | None, pipe: Connection) -> None:
    os.setsid()  # Ctrl-C then reaches only the parent, and this rank's own children end with it
    for number in _FATAL_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    tqdm.set_lock(threading.RLock())  # tqdm's default lock is a semaphore, which a killed rank would leak
    threading.Thread(target=_end_with_the_parent, args=(scratch,), daemon=True).start()
    # `pipe.send` would pass a tensor as a handle to shared memory that dies with this rank, so pickle here.
    try:
        message = pickle.dumps(body(rank))
    except ShardingError as error:
        message = pickle.dumps(ShardingError(str(error)))
    except BaseException as error:
        message = pickle.dumps(RankFailure(f"Rank {rank} failed:\n{_describe(error)}"))
    with contextlib.suppress(OSError):  # as after `| head`
        sys.stdout.flush()
    pipe.send_bytes(message)
    threading.Event().wait()  # until killed, since a peer may still be reading this rank's memory


def _run_in_group(function: Callable[[RankPlace], Result], place: RankPlace, ranks: int, rank: int) -> Result:
    if place.device_type == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    join_group(rank, ranks, place.device_type, place.folder / "store")
    return function(place)


def _end_with_the_parent(scratch: Path | None) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return error.code
    return "".join(traceback.format_exception(root_cause(error), limit=-4, chain=False)).rstrip()
