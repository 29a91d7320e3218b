"""One tile of logits, as forward and backward both compute it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..projection.main_loop import accumulate, factor, stored_transposed
from ..projection.tiles import GemmTile
from ..runtime import Target
from ..soft_cap import tanh
from ..tile_access import add_bias, column_parts

LOWEST = torch.finfo(torch.float32).min  # stands in for a peak of -inf, which cannot be subtracted
_LOWEST = tl.constexpr(LOWEST)


def logits_arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float, tile: GemmTile, target: Target
) -> dict[str, Any]:
    transposed = stored_transposed(weight.T)
    return {
        "x": factor(x, tile.rows, tile.depth, target),
        "weight": factor(weight.T, tile.depth, tile.columns, target, transposed),
        "bias": None if bias is None else bias.contiguous(),
        "softcap": float(softcap) if softcap else None,
        "tokens": x.shape[0],
        "vocabulary": weight.shape[0],
        "width": x.shape[1],
        "TRANSPOSED": transposed,
        **tile.arguments(x.dtype, target),
    }


@triton.jit
def product_parts(
    head: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """A tile of x @ weight.T, divided by columns so that an epilogue fits in the registers beside it."""
    x, weight, width = head
    zeros, steps = tl.zeros((ROWS, COLUMNS), tl.float32), tl.cdiv(width, DEPTH)
    totals = accumulate((zeros,), x, (weight,), row, column, 0, steps, DEPTH, False, TRANSPOSED, PRECISION)
    return column_parts(totals[0], PART)


@triton.jit
def to_logits(
    products: tl.tensor, bias: tl.tensor, softcap: tl.tensor, classes: tl.tensor, vocabulary: tl.tensor
) -> tl.tensor:
    """In fp32, and zero past the vocabulary."""
    logits = add_bias(products, bias, classes, vocabulary)
    if softcap is not None:
        logits = softcap * tanh(logits * (1 / softcap))
    return logits


@triton.jit
def fold_logits(
    statistics: tl.tuple, logits: tl.tensor, wanted: tl.tensor, classes: tl.tensor, vocabulary: tl.tensor
) -> tl.tuple:
    """Each row's peak, sum of exp(z - peak), target's logit and sum of logits, after some more `classes`."""
    peak, total, picked, logit_sum = statistics
    logit_sum += tl.sum(logits, 1)
    picked += tl.sum(tl.where(classes[None, :] == wanted[:, None], logits, 0.0), 1)
    logits = tl.where(classes[None, :] < vocabulary, logits, -float("inf"))
    higher = tl.maximum(peak, tl.max(logits, 1))
    shift = tl.maximum(higher, _LOWEST)
    total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
    return higher, total, picked, logit_sum


@triton.jit
def no_statistics(ROWS: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((ROWS,), tl.float32)
    return tl.full((ROWS,), -float("inf"), tl.float32), zeros, zeros, zeros


@triton.jit
def load_column(vector: tl.tensor, rows: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(vector + rows, mask=rows < tokens, other=0.0)[:, None]


@triton.jit
def logits_gradient(
    logits: tl.tensor, columns: tl.tuple, softcap: tl.tensor, classes: tl.tensor, vocabulary: tl.tensor
) -> tl.tensor:
    """The gradient before the bias and the soft cap, and zero past the vocabulary."""
    wanted, lse, of_softmax, at_target, everywhere = columns
    grad = of_softmax * tl.exp(logits - lse) + tl.where(
        classes[None, :] == wanted, at_target + everywhere, everywhere
    )
    if softcap is not None:
        saturation = logits * (1 / softcap)
        grad *= 1 - saturation * saturation
    return tl.where(classes[None, :] < vocabulary, grad, 0.0)


@triton.jit
def load_targets(
    target: tl.tensor, rows: tl.tensor, tokens: tl.tensor, first: tl.tensor, vocabulary: tl.tensor
) -> tl.tensor:
    """Each row's target among the `vocabulary` classes from `first` on, in 32 bits, or -1."""
    wanted = tl.load(target + rows, mask=rows < tokens, other=-1) - first
    return tl.where((wanted >= 0) & (wanted < vocabulary), wanted, -1).to(tl.int32)
