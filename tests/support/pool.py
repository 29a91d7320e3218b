"""Runs a test on several real ranks. The processes are started once and reused."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.stub_gpu.build import environment
from tpcompile.compat import join_fake_world
from tpcompile.tools.local_ranks import device_type_for, join_group

TIMEOUT = int(os.environ.get("RANK_TIMEOUT", 300))
RARE_COLLECTIONS = (20_000, 20, 20)  # compiling makes many objects that live long
_pools = {}


def on_ranks(size):
    """The decorated test runs on every rank, on CPUs. Its arguments must pickle."""
    return _on_pool(size, "cpu")


def on_devices(size):
    """The same on GPUs if there are any, which the ranks share. New tensors and `tp_mesh()` then use them."""
    return _on_pool(size, device_type_for(size))


def on_stub(size):
    """The same on the stub GPU, which the ranks share."""
    return _on_pool(size, "stub")


def on_stub_as_rank_0_of_8(test):
    """In one process, whose collectives move nothing."""
    return _on_pool(1, "stub among 8")(test)


def _on_pool(size, place):
    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            if (size, place) not in _pools:
                _pools[size, place] = _Pool(size, place)
            failure = _pools[size, place].run((test.__module__, test.__name__, arguments))
            if failure:
                pytest.fail(failure, pytrace=False)

        run.ranks = size
        return run

    return decorate


def extended(*values):
    """A case of a parametrized test that the default run leaves out."""
    return pytest.param(*values, marks=pytest.mark.extended)


def close_pools():
    for pool in list(_pools.values()):
        pool.close()


class _Pool:
    def __init__(self, size, place):
        context, self.size, self.place = multiprocessing.get_context("spawn"), size, place
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.workers = [], []
        with _children_on_stub(self.folder.name) if place.startswith("stub") else contextlib.nullcontext():
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = rank, size, place, Path(self.folder.name), theirs
                self.workers.append(context.Process(target=_serve, args=arguments))
                self.workers[-1].start()
                self.pipes.append(ours)
                theirs.close()

    def run(self, task):
        for pipe in self.pipes:
            pipe.send(task)
        waiting, failures, deadline = list(self.pipes), [], time.monotonic() + TIMEOUT
        while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                if failure := _receive(pipe):
                    failures.append(f"rank {self.pipes.index(pipe)}: {failure}")
                    deadline = min(deadline, time.monotonic() + 5)
        # After a failure on some ranks only, the others may be out of step.
        if waiting or 0 < len(failures) < self.size or not all(w.is_alive() for w in self.workers):
            self.close()
        return failures[0] if failures else "a rank hung" if waiting else None

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.folder.cleanup()
        if _pools.get((self.size, self.place)) is self:
            del _pools[self.size, self.place]


@contextlib.contextmanager
def _children_on_stub(folder):
    with mock.patch.dict(os.environ, environment(Path(folder))), mock.patch("sys.path", [folder, *sys.path]):
        yield


def _receive(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return "the process died"


def _serve(rank, size, place, folder, pipe):
    # PyTorch's flight recorder of collectives looks like a leak while it fills.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    torch.set_num_threads(1)
    gc.set_threshold(*RARE_COLLECTIONS)
    if place == "stub among 8":
        join_fake_world(0, 8)
    else:
        join_group(
            rank, size, "cpu" if place == "cpu" else "cuda", folder / "store", timedelta(seconds=TIMEOUT)
        )
    if place == "cuda":
        torch.set_default_device("cuda")
    while True:
        module, name, arguments = pipe.recv()
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())
