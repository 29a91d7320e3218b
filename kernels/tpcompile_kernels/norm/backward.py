"""The norm's gradients, in one pass over the matrices.

Each program keeps partial sums of the parameters' gradients in registers. `torch.sum` then adds those,
which it does in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import block_covering, ceil_div
from ..runtime import Runner
from ..runtime.target import Problem
from .forward import empty_vector
from .tiles import backward_tiles, load_parameter, load_rows, strided_rows


@triton.jit
def _load_inputs(
    sources: tl.tuple,
    weight: tl.tensor,
    weight_offset: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    """The normalised rows, the incoming gradient, and that gradient times the scale."""
    grad_normed, summed, mean, rstd = sources
    BLOCK: tl.constexpr = inside.shape[1]
    columns = tl.arange(0, BLOCK)[None, :]
    normalized = (load_rows(summed, rows, columns, inside, EVICTION) - mean) * rstd
    incoming = load_rows(grad_normed, rows, columns, inside, EVICTION)
    scaled = incoming
    if weight is not None:
        scaled *= load_parameter(weight, WIDTH, BLOCK, EVICTION) + weight_offset
    return normalized, incoming, scaled


@triton.jit(do_not_specialize=["tokens"])
def norm_backward_kernel(
    grad_normed: tl.tuple,
    grad_summed: tl.tuple,
    summed: tl.tuple,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    grad: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    tokens: tl.tensor,
    weight_offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    REREAD: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    columns = tl.arange(0, BLOCK)[None, :]
    weight_total = tl.zeros((ROWS, BLOCK), tl.float32)
    bias_total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(program * ROWS, tokens, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < tokens) & (columns < WIDTH)
        mean = 0.0 if means is None else tl.load(means + rows, mask=rows < tokens, other=0.0)
        rstd = tl.load(rstds + rows, mask=rows < tokens, other=0.0)
        sources = (grad_normed, summed, mean, rstd)
        normalized, incoming, scaled = _load_inputs(sources, weight, weight_offset, rows, inside, WIDTH, "")
        if grad_summed is not None and not REREAD:
            residual_grad = load_rows(grad_summed, rows, columns, inside, "")
        if means is None:
            along_row, along_ones = tl.sum(scaled * normalized, 1, keep_dims=True) / WIDTH, 0.0
        else:  # one reduction for both, so that the warps synchronise once
            both = tl.sum(tl.join(scaled * normalized, scaled), 1, keep_dims=True)
            along_row, along_ones = tl.split(both / WIDTH)
        if REREAD:  # under another eviction policy, or the compiler would merge the two reads
            normalized, incoming, scaled = _load_inputs(
                sources, weight, weight_offset, rows, inside, WIDTH, "evict_first"
            )
            if grad_summed is not None:
                residual_grad = load_rows(grad_summed, rows, columns, inside, "")
        weight_total += incoming * normalized
        bias_total += incoming
        result = (scaled - normalized * along_row - along_ones) * rstd
        if grad_summed is not None:
            result += residual_grad
        tl.store(grad + rows * WIDTH + columns, result, mask=inside)
    offsets = program * WIDTH + columns
    if weight_partials is not None:
        tl.store(weight_partials + offsets, tl.sum(weight_total, 0, keep_dims=True), mask=columns < WIDTH)
    if bias_partials is not None:
        tl.store(bias_partials + offsets, tl.sum(bias_total, 0, keep_dims=True), mask=columns < WIDTH)


def backward_outputs(summed: Tensor, weight: Tensor | None, has_bias: bool) -> tuple[Tensor, Tensor, Tensor]:
    width = summed.shape[1]
    grad_weight = empty_vector(summed, 0 if weight is None else width)
    return summed.new_empty(summed.shape), grad_weight, empty_vector(summed, width if has_bias else 0)


def launch_backward(
    runner: Runner,
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    centered: bool,
    weight_offset: float,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole gradient of `summed`, and in fp32 those of the weight and the bias, [0] where absent."""
    grad, grad_weight, grad_bias = backward_outputs(summed, weight, has_bias)
    if grad.numel() == 0:
        return grad, grad_weight.zero_(), grad_bias.zero_()
    tokens, width = summed.shape
    loaded = sum(matrix.element_size() for matrix in (grad_normed, grad_summed, summed) if matrix is not None)
    problem: Problem = {"tokens": tokens, "width": width, "bytes": loaded}
    tile = runner.choose("norm_backward", problem, backward_tiles(runner.target, tokens, width, loaded))
    programs = min(ceil_div(tokens, tile.rows), tile.residents * runner.target.multiprocessors)
    weight_partials = None if weight is None else grad_weight.new_empty((programs, width))
    bias_partials = grad_bias.new_empty((programs, width)) if has_bias else None
    runner.launch(
        norm_backward_kernel,
        programs,
        grad_normed=strided_rows(grad_normed),
        grad_summed=strided_rows(grad_summed),
        summed=strided_rows(summed),
        weight=None if weight is None else weight.contiguous(),
        means=mean.contiguous() if centered else None,
        rstds=rstd.contiguous(),
        grad=grad,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        tokens=tokens,
        weight_offset=float(weight_offset),
        WIDTH=width,
        ROWS=tile.rows,
        BLOCK=block_covering(width),
        STAGES=tile.stages,
        REREAD=tile.reread,
        num_warps=tile.warps,
    )
    for partials, total in ((weight_partials, grad_weight), (bias_partials, grad_bias)):
        if partials is not None:
            torch.sum(partials, 0, out=total)
    return grad, grad_weight, grad_bias
