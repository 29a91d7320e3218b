"""The head's gradients, from logits that are recomputed a chunk at a time.

Chunks divide the tokens or the vocabulary, whichever is longer. If they divide the tokens, each chunk gives
some complete rows of x's gradient, and adds to a running sum of the weight's. Otherwise it is the reverse.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div, tiled, writable
from ..runtime import Runner
from ..tile_access import store_tile, tile_corner
from .chunks import Chunk, choose_tile, padded_classes, plan_chunks
from .logits import load_column, load_targets, logits_arguments, logits_gradient, product_parts, to_logits
from .running_sum import RunningSum


@triton.jit(do_not_specialize=["tokens", "vocabulary", "width", "first_class"])
def head_loss_backward_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    softcap: tl.tensor,
    target: tl.tensor,
    lse: tl.tensor,
    softmax_scale: tl.tensor,
    target_scale: tl.tensor,
    uniform: tl.tensor,
    grad_logits: tl.tensor_descriptor,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    first_class: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), tokens, vocabulary, ROWS, COLUMNS, BAND)
    parts = product_parts((x, weight, width), row, column, ROWS, COLUMNS, DEPTH, PART, TRANSPOSED, PRECISION)
    rows = row + tl.arange(0, ROWS)
    wanted = load_targets(target, rows, tokens, first_class, vocabulary)[:, None]
    row_lse = load_column(lse, rows, tokens)
    of_softmax = load_column(softmax_scale, rows, tokens)
    at_target = load_column(target_scale, rows, tokens)
    everywhere = 0.0 if uniform is None else load_column(uniform, rows, tokens)
    columns = wanted, row_lse, of_softmax, at_target, everywhere
    for part in tl.static_range(len(parts)):
        classes = column + part * PART + tl.arange(0, PART)
        logits = to_logits(parts[part], bias, softcap, classes, vocabulary)
        grad = logits_gradient(logits, columns, softcap, classes, vocabulary)
        store_tile(grad_logits, (), row, column + part * PART, grad)


def _chunk_memory(chunk: Chunk, written: Tensor, shape: tuple[int, int]) -> Tensor:
    if not chunk.borrows:
        return written.new_empty(shape)
    return written[chunk.rows.stop :].view(-1)[: shape[0] * shape[1]].view(shape)


def backward_outputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad_weight = weight.new_empty(weight.shape if needs_weight else (0,))
    grad_bias = x.new_empty((0,)) if bias is None or not needs_weight else bias.new_empty(bias.shape)
    return x.new_empty(x.shape), grad_weight, grad_bias


@torch.no_grad()  # `out=` refuses factors that require a gradient
def launch_backward(
    runner: Runner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    lse: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    uniform: Tensor | None,
    softcap: float,
    needs_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias, the last two of shape [0] where absent or not needed.

    The gradient of z is softmax_scale * exp(z - lse) + target_scale * onehot(target) + uniform.
    """
    grad_x, grad_weight, grad_bias = backward_outputs(x, weight, bias, needs_weight)
    (tokens, width), vocabulary = x.shape, weight.shape[0]
    if tokens == 0 or vocabulary == 0:
        return grad_x.zero_(), grad_weight.zero_(), grad_bias.zero_()
    by_class = needs_weight and vocabulary > tokens
    total, length = (vocabulary, tokens) if by_class else (tokens, padded_classes(vocabulary))
    written, summed, factor = (grad_weight, grad_x, x) if by_class else (grad_x, grad_weight, weight)
    spare = runner.target.l2_cache // 4 // x.element_size()
    chunks = plan_chunks(total, length, width, spare, summed.numel() if x.element_size() == 2 else 0)
    typical = ceil_div(total, len(chunks))
    shape = (tokens, typical) if by_class else (typical, vocabulary)
    tile = choose_tile(runner, "head_loss_backward", x.dtype, *shape, width)
    if bias is not None or softcap:  # their epilogue spills under a cap on registers
        tile = replace(tile, registers=0)
    vectors = {"target": target, "lse": lse, "softmax_scale": softmax_scale, "target_scale": target_scale}
    bias_total = lse.new_zeros(grad_bias.shape)

    def take(chunk: Chunk, running: RunningSum | None) -> None:
        rows, classes = (slice(0, tokens), chunk.rows) if by_class else (chunk.rows, slice(0, vocabulary))
        height, count = rows.stop - rows.start, classes.stop - classes.start
        padded = _chunk_memory(chunk, written, (height, padded_classes(count)))
        part = None if bias is None else bias[classes]
        runner.launch(
            head_loss_backward_kernel,
            ceil_div(height, tile.rows) * ceil_div(padded.shape[1], tile.columns),
            grad_logits=tiled(padded, tile.rows, tile.part, runner.target),
            first_class=classes.start,
            uniform=None if uniform is None else uniform[rows].contiguous(),
            **{name: vector[rows].contiguous() for name, vector in vectors.items()},
            **logits_arguments(x[rows], weight[classes], part, softcap, tile, runner.target),
        )
        grad_logits = padded[:, :count]
        by_row = grad_logits.T if by_class else grad_logits
        torch.mm(by_row, factor, out=written[chunk.rows])
        other = weight[classes] if by_class else x[rows]
        if running is not None:
            running.add(padded if by_class else padded.T, other)
        elif needs_weight:
            torch.mm(by_row.T, other, out=summed)
        if grad_bias.numel():
            bias_total[classes] += grad_logits.sum(0, dtype=torch.float32)

    if needs_weight and len(chunks) > 1:
        with writable(summed) as (aligned,):
            running = RunningSum(runner, aligned, len(chunks), typical)
            for chunk in chunks:
                take(chunk, running)
    else:
        for chunk in chunks:
            take(chunk, None)
    return grad_x, grad_weight, grad_bias.copy_(bias_total)
