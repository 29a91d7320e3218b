"""Everything that ranks must agree on. It follows from shapes and the group, and never from a tile."""

from dataclasses import dataclass

import torch

from ..operands import VECTOR_BYTES, ceil_div
from . import buffer
from .peers import Link, Peers

_GRAIN = 16  # chunks are multiples of this many elements, from which Triton infers wide accesses
_ONE_SHOT_CHUNKS = buffer.FLAGS.value // buffer.MAX_RANKS
_TWO_SHOT_CHUNKS = buffer.FLAGS.value // 4
_GATHER_CHUNKS = 32  # few programs send these, and each chunk costs its sender a fence


def _round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def _chunk(elements: int, dtype: torch.dtype, link: Link, most: int) -> int:
    return _round_up(max(1, link.chunk_bytes // dtype.itemsize, ceil_div(elements, most)), _GRAIN)


@dataclass(frozen=True)
class AllReduceRound:
    """One round of an all-reduce. A slot holds each rank's partial sum, and with two shots also the total."""

    elements: int
    chunk: int  # elements behind one flag
    two_shot: bool
    stride: int  # elements from one rank's partial sum to the next

    def slot_elements(self, ranks: int) -> int:
        return ranks * self.stride + self.two_shot * self.elements


def _reduction(elements: int, dtype: torch.dtype, ranks: int, link: Link) -> AllReduceRound:
    # One shot sends (ranks - 1) tensors, and two shots send 2 / ranks of that.
    saved_bytes = elements * dtype.itemsize * (ranks - 1) * (ranks - 2) // ranks
    chunk = _chunk(elements, dtype, link, _TWO_SHOT_CHUNKS)
    if saved_bytes >= link.hop_bytes and elements >= ranks * chunk:
        return AllReduceRound(elements, chunk, True, ceil_div(elements, ranks * chunk) * chunk)
    return AllReduceRound(
        elements, _chunk(elements, dtype, link, _ONE_SHOT_CHUNKS), False, _round_up(elements, _GRAIN)
    )


def plan_reduction(peers: Peers, elements: int, dtype: torch.dtype) -> AllReduceRound:
    """For all the elements, or for rounds of fewer if a slot is too small."""
    plan = _reduction(elements, dtype, peers.ranks, peers.link)
    if plan.slot_elements(peers.ranks) * dtype.itemsize <= peers.slot_bytes:
        return plan
    return plan_reduction(peers, _round_up(elements // 2, _GRAIN), dtype)


def gather_chunk(peers: Peers, elements: int, dtype: torch.dtype) -> int:
    return _chunk(elements, dtype, peers.link, _GATHER_CHUNKS)


def row_pitch(width: int, dtype: torch.dtype) -> int:
    """The elements that a row takes in a slot."""
    return _round_up(max(1, width), VECTOR_BYTES // dtype.itemsize)


def rows_per_round(peers: Peers, width: int, dtype: torch.dtype) -> int:
    """For each rank, in a gather or a scatter."""
    if rows := peers.slot_bytes // (peers.ranks * row_pitch(width, dtype) * dtype.itemsize):
        return rows
    raise ValueError(
        f"buffers of {peers.buffers[0].numel()} bytes cannot hold one row of {width} from each rank: "
        f"give the group at least {rows_buffer_bytes(peers.ranks, 1, width, dtype)}"
    )


def rows_buffer_bytes(ranks: int, rows: int, width: int, dtype: torch.dtype) -> int:
    """The buffer that gathers or scatters `[ranks, rows, width]` in one round."""
    return buffer.buffer_bytes(ranks * rows * row_pitch(width, dtype) * dtype.itemsize)


def all_reduce_buffer_bytes(ranks: int, elements: int, dtype: torch.dtype, link: Link | None = None) -> int:
    """The buffer that reduces exactly this many elements in one round."""
    plan = _reduction(elements, dtype, ranks, link or Link())
    return buffer.buffer_bytes(plan.slot_elements(ranks) * dtype.itemsize)
