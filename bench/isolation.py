"""Runs jobs in a worker process, and replaces the worker when a job breaks it."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

Outcome = dict[str, Any]
Job = Callable[[], Outcome]  # picklable


class Worker:
    """A job that does not return gets the `status` "error", "crashed" or "timeout", and a `reason`."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, job: Job, seconds: float) -> Outcome:
        process, connection = self._running or self._start()
        try:
            connection.send(job)
            if not connection.poll(seconds):
                self.close(patience=0)
                return {"status": "timeout", "reason": f"no result in {seconds:.0f} s"}
            outcome, usable = connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            return {"status": "crashed", "reason": f"the worker ended with exit code {process.exitcode}"}
        if not usable:
            self.close()
        return outcome

    def close(self, patience: float = 5) -> None:
        if self._running is not None:
            process, connection = self._running
            connection.close()
            process.join(patience)
            process.kill()
            process.join(10)
            self._running = None

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running


def _serve(connection: Connection) -> None:
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        try:
            outcome = job()
        except Exception as error:
            outcome = {"status": "error", "reason": first_line(error), "traceback": traceback.format_exc()}
        connection.send((outcome, _context_is_usable()))


def _context_is_usable() -> bool:
    """After a fault such as an illegal address, every CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
