"""The loss's GEMMs take their tiles from the projections' table."""

from typing import Any

import torch

from tpcompile_kernels.projection.tiles import Gemm, GemmTile, schedule
from tpcompile_kernels.runtime import Runner


def choose_tile(
    runner: Runner, kernel: str, dtype: torch.dtype, rows: int, columns: int, depth: int, roomy: bool = False
) -> GemmTile:
    """A `roomy` tile leaves the registers of a second accumulator free, which a bias or a soft cap needs."""
    gemm = Gemm("gated" if roomy else "gradient", dtype, [rows], [columns], depth)
    return schedule(runner, kernel, gemm, roomy=roomy).tile


def tile_arguments(tile: GemmTile, dtype: torch.dtype) -> dict[str, Any]:
    """Without `PART`: these epilogues take the tile whole."""
    return {name: value for name, value in tile.arguments(dtype).items() if name != "PART"}
