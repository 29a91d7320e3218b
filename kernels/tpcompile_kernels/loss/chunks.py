"""Cuts the logits' gradient into chunks, and finds memory for them.

A line is one token or one word of the vocabulary, whichever direction is cut. Each line has a row in
the gradient that the chunks write in order, and the rows still to come can hold a chunk meanwhile.
"""

from dataclasses import dataclass

from tpcompile_kernels.operands import ceil_div

STEP = 256  # whole tiles, and addresses that stay aligned
_LEAST_LINES = 1024  # with fewer, moving the running sum takes longer than the product that adds to it
_LEAST_SHARE = 16


@dataclass(frozen=True)
class Chunk:
    lines: slice
    borrows: bool  # lies in the rows after `lines`, and not in memory of its own


def padded_words(words: int) -> int:
    """The length of a chunk's rows, which then start on cache lines."""
    return ceil_div(words, 64) * 64


def plan_chunks(lines: int, length: int, width: int, spare: int, sum_elements: int) -> list[Chunk]:
    """Chunks of `lines` lines that are `length` long, for a gradient whose rows are `width` long.

    `spare` elements are too few to be worth saving. Summing over chunks takes `sum_elements` more.
    """
    own = ceil_div(max(_LEAST_LINES, lines // _LEAST_SHARE, spare // length), STEP) * STEP
    if lines * length <= own * length + sum_elements:
        return [Chunk(slice(0, lines), borrows=False)]
    chunks, start = [], 0
    while start < lines:
        borrowed = (lines - start) * width // (width + length) // STEP * STEP
        stop = min(lines, start + max(own, borrowed))
        chunks.append(Chunk(slice(start, stop), borrows=borrowed >= own))
        start = stop
    return chunks
