"""Device functions that compute, cap and mask a tile of scores.

`head`, `queries` and `keys` broadcast to the tile, which may thus be transposed or hold several heads.
"""

import math

import torch
import triton
import triton.language as tl

from ..soft_cap import rough_tanh, tanh
from ..tile_access import load_tile
from .spans import shifts_at

LOG2_E = tl.constexpr(1 / math.log(2))
HIGHEST_SINK = tl.constexpr(torch.finfo(torch.float32).max / 2)  # finite in base 2 as well


@triton.jit
def row_products(
    left_tile: tl.tensor,
    right_tile: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`left @ right.T` over whole heads. Each is (operand, plane, first row), and a tile is one slice.

    A head too wide for the registers is divided into `SLICES` of `WIDTH` columns, and a program owns one
    slice of its results. It then reads all the slices again for each product, and ignores the tiles' values.
    """
    if SLICES == 1:
        total = tl.dot(left_tile, right_tile.T, input_precision=PRECISION)
    else:
        WIDTH: tl.constexpr = left_tile.shape[1]
        total = tl.zeros((left_tile.shape[0], right_tile.shape[0]), tl.float32)
        for column in tl.range(0, SLICES * WIDTH, WIDTH):
            left_slice = load_tile(left[0], left[1], left[2], column, left_tile.shape[0], WIDTH)
            right_slice = load_tile(right[0], right[1], right[2], column, right_tile.shape[0], WIDTH)
            total = tl.dot(left_slice, right_slice.T, total, input_precision=PRECISION)
    return total


@triton.jit
def raw_scores(products: tl.tensor, scaling: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Scores before they are multiplied by `scaling.gain`, accurate enough for inputs of `dtype`."""
    if scaling.squeeze is not None:
        squeezed = products * scaling.squeeze
        products = tanh(squeezed) if dtype == tl.float32 else rough_tanh(squeezed)
    return products


@triton.jit
def in_band(band: tl.tuple, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The bounds are worked out for each row of the tile, since a thread holds few rows and many columns."""
    if keys.shape[0] == 1:
        last = tl.minimum(queries + band.highest, band.kv_length - 1)
        inside = (keys >= queries + band.lowest) & (keys <= last)
    else:
        last = tl.minimum(keys - band.lowest, band.q_length - 1)
        inside = (queries >= keys - band.highest) & (queries <= last)
    return inside


@triton.jit
def mask_values(
    mask: tl.tuple, band: tl.tuple, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    plane = tl.cast(batch, tl.int64) * mask.batch_stride + tl.cast(head, tl.int64) * mask.head_stride
    if mask.long_offsets:
        queries, keys = queries.to(tl.int64), keys.to(tl.int64)
    offsets = queries * mask.row_stride + keys * mask.column_stride
    inside = (queries < band.q_length) & (keys < mask.columns)
    return tl.load(mask.elements + plane + offsets, mask=inside, other=0)


@triton.jit
def with_mask(scores: tl.tensor, values: tl.tensor, fill: tl.tensor) -> tl.tensor:
    if values.dtype.is_floating():
        scores += values.to(tl.float32)
    else:
        scores = tl.where(values != 0, scores, fill)
    return scores


@triton.jit
def _row_shifts(
    mask: tl.tuple, band: tl.tuple, batch: tl.tensor, head: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    bits = tl.load(shifts_at(mask, band, batch, head) + queries, mask=queries < band.q_length, other=0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def sink_scores(
    sinks: tl.tuple, mask: tl.tuple, band: tl.tuple, batch: tl.tensor, head: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    """In base 2 and less the row's shift, like the scores that they compete with."""
    offsets = tl.cast(batch, tl.int64) * sinks.batch_stride + tl.cast(head, tl.int64) * sinks.head_stride
    offsets += queries.to(tl.int64) * sinks.row_stride
    logits = tl.load(sinks.elements + offsets, mask=queries < band.q_length, other=0).to(tl.float32)
    if mask is not None:
        # Where a bias of the lowest float hides a whole row, this would otherwise become infinite.
        logits -= _row_shifts(mask, band, batch, head, queries)
        logits = tl.where(logits > HIGHEST_SINK, HIGHEST_SINK, logits)
    return logits * LOG2_E


@triton.jit
def masked_scores(
    raw: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    band: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tuple:
    """Scores in base 2, less their row's shift, and whether each still depends on its product.

    The shift comes off after the bias has absorbed what it would in eager mode, and before the
    change of base could overflow.
    """
    differentiable = True
    if mask is None:
        scores = raw * scaling.gain_base2
    else:
        values = mask_values(mask, band, batch, head, queries, keys)
        shift = _row_shifts(mask, band, batch, head, queries)
        scores = with_mask(raw * scaling.gain, values, mask.fill) - shift
        scores *= LOG2_E
        if not values.dtype.is_floating():
            differentiable = values != 0
    # `where` comes last, or the multiplication would form an FMA with the subtraction of a huge maximum.
    return tl.where(in_band(band, queries, keys), scores, float("-inf")), differentiable
