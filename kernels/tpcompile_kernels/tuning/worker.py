"""Runs jobs in another process, and replaces that process when a job breaks it.

It is a fresh interpreter: CUDA does not survive a fork, and `multiprocessing` would run the user's script.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

Outcome = dict[str, Any]  # JSON, with a "status"
Job = Callable[[], Outcome]  # picklable

_POLL_SECONDS = 0.25


class Worker:
    """A job that does not return gets the `status` "error", "crashed" or "timeout", and a `reason`."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._child: _Child | None = None

    def run(self, job: Job, seconds: float, is_cancelled: Callable[[], bool] = lambda: False) -> Outcome:
        """The job is stopped after `seconds`, or as soon as it `is_cancelled`."""
        child = self._child = self._child or _Child(self._environment)
        try:
            child.connection.send(job)
            began = time.monotonic()
            while not child.connection.poll(_POLL_SECONDS):
                if (waited := time.monotonic() - began) > seconds or is_cancelled():
                    self.close(patience=0)
                    return {"status": "timeout", "reason": f"no result in {waited:.0f} s"}
            outcome, usable = child.connection.recv()
        except (EOFError, ConnectionError):
            output = child.last_output()
            self.close()
            reason = f"the worker ended with exit code {child.process.returncode}"
            return {"status": "crashed", "reason": reason, "output": output}
        except BaseException:  # the job's answer must not be taken for the next one's
            self.close(patience=0)
            raise
        if not usable:
            self.close()
        return outcome

    def close(self, patience: float = 5) -> None:
        if self._child is not None:
            self._child.end(patience)
            self._child = None


class _Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                env={**os.environ, **environment, "PYTHONPATH": search_path},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                process_group=0,  # so that the compilers that it starts end with it
            )

    def last_output(self) -> str:
        self._output.seek(0)
        return self._output.read()[-2000:].decode(errors="replace")

    def end(self, patience: float) -> None:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            # A process that is stuck in the driver outlives even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self._output.close()


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # a child that held it open would hide a crash
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    connection = Connection(descriptor)
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            outcome = pickle.loads(message)()
        except Exception as error:
            outcome = {"status": "error", "reason": first_line(error), "traceback": traceback.format_exc()}
        connection.send((outcome, context_is_usable()))


def _end_with(parent: int) -> None:
    """A launcher that kills its ranks must not leave a job holding the GPU."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def context_is_usable() -> bool:
    """After a fault such as an illegal address, every CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def first_line(error: BaseException) -> str:
    """Of the error itself or, where that line only introduces another error, of that one."""
    line = f"{type(error).__name__}: {error}".splitlines()[0].strip()
    if not line.endswith(":"):
        return line
    inner = getattr(error, "inner_exception", None) or error.__cause__  # Dynamo's, or Triton's
    return first_line(inner) if inner else " ".join([line, *str(error).strip().splitlines()[1:][-1:]])
