"""A GEMM whose epilogue folds each tile of logits into a running softmax, and writes no logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div
from ..runtime import Runner
from ..tile_access import banded_order
from .chunks import choose_tile
from .logits import (
    LOWEST,
    fold_logits,
    load_targets,
    logits_arguments,
    no_statistics,
    product_parts,
    to_logits,
)

_LEAST_SPLITS = 16  # so that the programs in flight cover few rows of x, which then stay in L2
_LONGEST_SPAN = 16


@triton.jit(do_not_specialize=["tokens", "vocabulary", "width", "span"])
def head_loss_forward_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    softcap: tl.tensor,
    target: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each program covers `span` classes, and stores its statistics in `partials` [splits, 4, tokens]."""
    block, split = banded_order(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.cdiv(vocabulary, span), BAND)
    row = block * ROWS
    rows = row + tl.arange(0, ROWS)
    wanted = load_targets(target, rows, tokens, 0, vocabulary)
    statistics = no_statistics(ROWS)
    head = (x, weight, width)
    for column in tl.range(split * span, tl.minimum(split * span + span, vocabulary), COLUMNS, flatten=True):
        parts = product_parts(head, row, column, ROWS, COLUMNS, DEPTH, PART, TRANSPOSED, PRECISION)
        for part in tl.static_range(len(parts)):
            classes = column + part * PART + tl.arange(0, PART)
            logits = to_logits(parts[part], bias, softcap, classes, vocabulary)
            statistics = fold_logits(statistics, logits, wanted, classes, vocabulary)
    for index in tl.static_range(4):
        partial = partials + (split * 4 + index).to(tl.int64) * tokens
        tl.store(partial + rows, statistics[index], mask=rows < tokens)


def _tiles_per_program(blocks: int, tiles: int, multiprocessors: int) -> int:
    """The span with the least work on the busiest multiprocessor, where a start costs 1/8 of a tile."""
    spans = range(1, min(_LONGEST_SPAN, ceil_div(tiles, min(_LEAST_SPLITS, multiprocessors))) + 1)
    return min(
        spans, key=lambda span: ceil_div(blocks * ceil_div(tiles, span), multiprocessors) * (8 * span + 1)
    )


def forward_outputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    peak, total, picked, logit_sum = (x.new_empty(x.shape[:1], dtype=torch.float32) for _ in range(4))
    return peak, total, picked, logit_sum


def launch_forward(
    runner: Runner, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, softcap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each token, in fp32: the peak of z, the sum of exp(z - peak), z[target] or 0, and the sum of z."""
    peak, total, picked, logit_sum = forward_outputs(x)
    (tokens, width), vocabulary = x.shape, weight.shape[0]
    if tokens == 0 or vocabulary == 0:
        return peak.fill_(-torch.inf), total.zero_(), picked.zero_(), logit_sum.zero_()
    roomy = bias is not None or softcap != 0
    tile = choose_tile(runner, "head_loss_forward", x.dtype, tokens, vocabulary, width, roomy)
    blocks, tiles = ceil_div(tokens, tile.rows), ceil_div(vocabulary, tile.columns)
    span = tile.columns * _tiles_per_program(blocks, tiles, runner.target.multiprocessors)
    splits = ceil_div(vocabulary, span)
    partials = peak.new_empty((splits, 4, tokens))
    runner.launch(
        head_loss_forward_kernel,
        blocks * splits,
        target=target.contiguous(),
        partials=partials,
        span=span,
        **logits_arguments(x, weight, bias, softcap, tile, runner.target),
    )
    peaks, totals, picks, logit_sums = partials.unbind(1)
    torch.amax(peaks, 0, out=peak)
    totals *= (peaks - peak.clamp(min=LOWEST)).exp_()
    for partial, result in ((totals, total), (picks, picked), (logit_sums, logit_sum)):
        torch.sum(partial, 0, out=result)
    return peak, total, picked, logit_sum
