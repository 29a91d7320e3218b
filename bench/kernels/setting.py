from dataclasses import dataclass, field

import torch

from tpcompile_kernels.runtime.table import Tiles
from tpcompile_kernels.tuning.timing import Timer


@dataclass(frozen=True)
class Setting:
    """How a case is run. It is sent to the worker process."""

    device: torch.device
    timer: Timer | None  # None in the interpreter, whose times say nothing about speed
    sweep: bool = False  # whether to try every candidate of the choices that `tiles` leaves open
    tiles: Tiles = field(default_factory=dict)
    dry_run: bool = False  # on the stub GPU, which computes nothing
