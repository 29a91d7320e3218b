"""What the tuner's worker process does with a workload."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ..runtime import gpu_at
from ..runtime.table import Tiles
from ..workload import Workload
from .choices import precompile, usable_cores
from .measure import measure
from .timing import time_interleaved
from .worker import Outcome

COMPILING_THREADS = 4
MOST_SHRINKING = 8


def measure_on_gpu(workload: Workload, device: torch.device, settled: Tiles, tf32: bool) -> Outcome:
    """Beside a model that leaves too little memory, it takes fewer sequences or tokens, and says so."""
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    precompile([workload], gpu_at(device).target, min(COMPILING_THREADS, usable_cores()))
    rows = "batch" if hasattr(workload, "batch") else "tokens"
    count, factor = getattr(workload, rows), 1
    with _alone_on(device):
        while True:
            try:
                outcome = measure(
                    replace(workload, **{rows: count // factor}), device, time_interleaved, settled
                )
                return outcome | ({"shrunk": factor} if factor > 1 else {})
            except torch.OutOfMemoryError:
                if (factor := 2 * factor) > min(count, MOST_SHRINKING):
                    raise


@contextlib.contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    """Ranks that share a GPU would disturb each other's timings."""
    name = f"tpcompile-tuning-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
    with Path(tempfile.gettempdir(), name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
