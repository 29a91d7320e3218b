"""Device functions that cap and mask a tile of scores.

`head`, `queries` and `keys` broadcast to the tile, which may thus be transposed or hold several heads.
"""

import math

import triton
import triton.language as tl

from tpcompile_kernels.attention.spans import shifts_at
from tpcompile_kernels.soft_cap import rough_tanh, tanh

LOG2_E = tl.constexpr(1 / math.log(2))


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
        shift = tl.load(shifts_at(mask, band, batch, head) + queries, mask=queries < band.q_length, other=0)
        scores = with_mask(raw * scaling.gain, values, mask.fill) - shift.to(tl.float32, bitcast=True)
        scores *= LOG2_E
        if not values.dtype.is_floating():
            differentiable = values != 0
    # `where` comes last, or the multiplication would form an FMA with the subtraction of a huge maximum.
    return tl.where(in_band(band, queries, keys), scores, float("-inf")), differentiable
