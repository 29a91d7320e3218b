"""Divides the loss's products into chunks and tiles, and finds memory for the chunks.

Each chunk of the logits' gradient yields some rows of one result, the gradient of x or of the weight. Chunks
run in order, so the rows that are not written yet are free memory, and a chunk that fits there borrows them.
"""

from dataclasses import dataclass, replace

import torch

from ..operands import ceil_div
from ..projection.tiles import Gemm, GemmTile, choose_grid
from ..runtime import Runner

STEP = 256  # whole tiles, and addresses that stay aligned
_LEAST_ROWS = 1024  # with fewer, moving the running sum takes longer than the product that adds to it
_LEAST_SHARE = 16


@dataclass(frozen=True)
class Chunk:
    rows: slice
    borrows: bool  # lies in the rows after `rows`, and not in memory of its own


def padded_classes(classes: int) -> int:
    """The length of a chunk's rows, which then start on cache lines."""
    return ceil_div(classes, 64) * 64


def plan_chunks(rows: int, length: int, width: int, spare: int, sum_elements: int) -> list[Chunk]:
    """For a result of `[rows, width]`, each row of which needs `length` elements of the logits' gradient.

    A chunk may always allocate `spare` elements. Several chunks need `sum_elements` for their running sum.
    """
    own = ceil_div(max(_LEAST_ROWS, rows // _LEAST_SHARE, spare // length), STEP) * STEP
    if rows * length <= own * length + sum_elements:
        return [Chunk(slice(0, rows), borrows=False)]
    chunks, start = [], 0
    while start < rows:
        borrowed = (rows - start) * width // (width + length) // STEP * STEP
        stop = min(rows, start + max(own, borrowed))
        chunks.append(Chunk(slice(start, stop), borrows=borrowed >= own))
        start = stop
    return chunks


def choose_tile(
    runner: Runner, kernel: str, dtype: torch.dtype, rows: int, columns: int, depth: int, roomy: bool = False
) -> GemmTile:
    """From the projections' table. A `roomy` one leaves a long epilogue a second accumulator's registers."""
    gemm = Gemm("gated" if roomy else "activation", dtype, [rows], [columns], depth, may_persist=False)
    tile = choose_grid(runner, kernel, gemm, roomy=roomy).tile
    # On AMD, dividing a tile into parts passes it through more shared memory than there is.
    return replace(tile, part=tile.columns) if runner.target.amd_architecture else tile
