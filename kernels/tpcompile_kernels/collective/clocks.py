"""The clocks that time a wait, read each time that a flag is polled.

Each clock takes and returns the nanoseconds waited, and the time at which waiting began or else 0.
"""

import operator
import time
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer
from triton.language.extra.hip import memrealtime

from ..runtime import Target

_SHORTEST_NAP, _LONGEST_NAP = 200_000, 20_000_000


@triton.jit
def _since(began: tl.tensor, now: tl.tensor) -> tl.tuple:
    began = tl.where(began == 0, now, began)
    return now - began, began


@triton.jit
def _nvidia_clock(waited: tl.tensor, began: tl.tensor) -> tl.tuple:
    return _since(began, globaltimer())


@triton.jit
def _amd_clock(waited: tl.tensor, began: tl.tensor) -> tl.tuple:
    return _since(began, memrealtime() * 10)  # it ticks at 100 MHz


def napping_clock(waited: tl.tensor, began: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives the core away. Only the sleep asked for counts, and not the wait for a core after it."""
    nap = min(_SHORTEST_NAP + operator.index(waited) // 2, _LONGEST_NAP)
    time.sleep(nap / 1e9)
    return waited + nap, began


def clock_for(target: Target) -> Any:
    return _amd_clock if target.amd_architecture else _nvidia_clock
