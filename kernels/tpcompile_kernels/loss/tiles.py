"""The loss's GEMMs take their tiles from the projections' table."""

from dataclasses import replace

import torch

from tpcompile_kernels.projection.tiles import Gemm, GemmTile, choose_grid
from tpcompile_kernels.runtime import Runner


def choose_tile(
    runner: Runner, kernel: str, dtype: torch.dtype, rows: int, columns: int, depth: int, roomy: bool = False
) -> GemmTile:
    """A `roomy` tile leaves the registers of a second accumulator free, for a long epilogue in a loop."""
    gemm = Gemm("gated" if roomy else "activation", dtype, [rows], [columns], depth, may_persist=False)
    tile = choose_grid(runner, kernel, gemm, roomy=roomy).tile
    # On AMD, dividing a tile into parts passes it through more shared memory than there is.
    return replace(tile, part=tile.columns) if runner.target.amd_architecture else tile
