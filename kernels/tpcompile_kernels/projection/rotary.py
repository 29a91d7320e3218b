"""RoPE: out[j] = y[j] * cos[j] + y[partner(j)] * sin[j] within a head, with the sign already in sin."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..operands import MAX_ROW_STRIDE


@dataclass(frozen=True)
class Rotary:
    """Rotates the first `count` projections. Token m uses row m % P of the tables, which are [P, R]."""

    cos: Tensor
    sin: Tensor
    count: int
    head_size: int
    interleaved: bool

    @property
    def min_tile_columns(self) -> int:
        """The narrowest tile that can rotate in its epilogue, or more than any tile has.

        A column's partner must be in the same tile, at an index that differs in one bit.
        """
        size = self.cos.shape[1]
        if self.interleaved or size == 2:
            return 2
        return size if size.bit_count() == 1 and self.head_size % size == 0 else MAX_ROW_STRIDE + 1


def rotary_of(
    cos: Tensor | None, sin: Tensor | None, count: int, head_size: int, interleaved: bool
) -> Rotary | None:
    if cos is None or sin is None or count == 0:
        return None
    return Rotary(cos, sin, count, head_size, interleaved)


def rotary_arguments(rotary: Rotary | None) -> dict[str, Any]:
    if rotary is None:
        return {"cos": None, "sin": None, "period": 0, "rotated": 0, "HEAD": 0, "ROTARY": 0, "DISTANCE": 0}
    period, size = rotary.cos.shape
    return {
        "cos": rotary.cos.contiguous(),
        "sin": rotary.sin.contiguous(),
        "period": period,
        "rotated": rotary.count,
        "HEAD": rotary.head_size,
        "ROTARY": size,
        "DISTANCE": 1 if rotary.interleaved else size // 2,
    }


@triton.jit
def load_angles(
    cos: tl.tensor,
    sin: tl.tensor,
    period: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    HEAD: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tuple:
    """The cosines and sines of a tile, and which of its columns rotate. None do unless `wanted`."""
    places = (columns % HEAD)[None, :]
    rotating = (places < ROTARY) & wanted
    offsets = (rows % period).to(tl.int64)[:, None] * ROTARY + places
    return tl.load(cos + offsets, mask=rotating), tl.load(sin + offsets, mask=rotating), rotating


@triton.jit
def rotate(values: tl.tensor, partners: tl.tensor, angles: tl.tuple) -> tl.tensor:
    cos, sin, rotating = angles
    return tl.where(rotating, values * cos.to(tl.float32) + partners * sin.to(tl.float32), values)


@triton.jit
def swap_columns(tile: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Column j of the result is column j ^ DISTANCE.

    As integers, (a + b) - a is b. Unlike `tl.split` and `tl.join`, that keeps the registers' layout.
    """
    pairs = tile.reshape(tile.shape[0], tile.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    bits = pairs.to(tl.int32, bitcast=True)
    swapped = tl.sum(bits, 2, keep_dims=True) - bits
    return swapped.to(tl.float32, bitcast=True).reshape(tile.shape[0], tile.shape[1])


@triton.jit
def partner_columns(
    columns: tl.tensor, HEAD: tl.constexpr, ROTARY: tl.constexpr, DISTANCE: tl.constexpr
) -> tl.tensor:
    """For any head size. Columns that do not rotate are given some column of their own head."""
    if DISTANCE == 1:
        partners = columns ^ 1
    else:
        places = columns % HEAD
        partners = columns // HEAD * HEAD + (places + DISTANCE) % ROTARY
    return partners
