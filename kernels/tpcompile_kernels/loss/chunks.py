"""Divides the logits' gradient into chunks, and finds memory for them.

Each chunk yields some rows of one result, the gradient of x or of the weight. Chunks run in order, so the
rows that are not written yet are free memory, and a chunk that fits there borrows them.
"""

from dataclasses import dataclass

from tpcompile_kernels.operands import ceil_div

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
