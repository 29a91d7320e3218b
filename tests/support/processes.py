"""Starts, watches and ends the processes of a test. Needs Linux."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

PATIENCE = 300  # seconds, and far below the timeouts of the process groups


class Process(NamedTuple):
    pid: int
    parent: int
    session: int


def running():
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent, _, session, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z":
                yield Process(int(path.parent.name), int(parent), int(session))


def members_of(sessions):
    """Includes whatever the leaders of these sessions started, even after its parent has died."""
    return [process.pid for process in running() if process.session in sessions]


def end_sessions(sessions):
    for pid in members_of(sessions):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def as_in_a_terminal():
    """Starts a session, and restores the signals that a background job or `nohup` would ignore."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def start_command(log, main, *arguments):
    """Runs `main` like a command that writes to `log`, in a process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")  # a fork of this process could not use autograd
    context.set_forkserver_preload(["pytest", "tpcompile.tools.verify.command", "torch._inductor.compile_fx"])
    log.touch()
    (process := context.Process(target=_run_command, args=(log, main, arguments))).start()
    return process


def _run_command(log, main, arguments):
    as_in_a_terminal()
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.exit(main(*arguments))
