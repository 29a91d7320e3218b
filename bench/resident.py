"""This process's resident memory, as Linux counts it."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reset_peak() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak() -> int:
    return _status("VmHWM")


def shared() -> int:
    return _status("RssShmem")


def rise_during(function: Callable[[], object]) -> int:
    """From now on malloc hands large blocks back at once. That slows it, so time nothing afterwards."""
    for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(threshold, 64 << 10)
    reset_peak()
    before = peak()
    function()
    return max(0, peak() - before)  # Linux updates its counts in batches


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
