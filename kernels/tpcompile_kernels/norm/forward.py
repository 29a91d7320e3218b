"""The residual add and the norm, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..domain import Size
from ..operands import block_covering, ceil_div
from ..runtime import Runner
from ..runtime.target import Problem
from .tiles import forward_tiles, load_rows, normalize_rows, strided_rows


@triton.jit(do_not_specialize=["tokens"])
def norm_forward_kernel(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    values = load_rows(x, rows, columns, inside, "")
    if residual is not None:
        rounded = (values + load_rows(residual, rows, columns, inside, "")).to(summed.dtype.element_ty)
        tl.store(summed + rows * WIDTH + columns, rounded, mask=inside)
        values = rounded.to(tl.float32)
    result, mean, rstd = normalize_rows(values, weight, bias, eps, weight_offset, WIDTH, means is not None)
    tl.store(normed + rows * WIDTH + columns, result, mask=inside)
    tl.store(rstds + rows, rstd, mask=rows < tokens)
    if means is not None:
        tl.store(means + rows, mean, mask=rows < tokens)


def empty_vector(like: Tensor, size: Size) -> Tensor:
    return like.new_empty((size,), dtype=torch.promote_types(like.dtype, torch.float32))


def forward_outputs(
    x: Tensor, residual: Tensor | None, centered: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if residual is None:
        summed = x.new_empty((0,))
    else:
        summed = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    mean, rstd = empty_vector(summed, x.shape[0] if centered else 0), empty_vector(summed, x.shape[0])
    return x.new_empty(x.shape, dtype=dtype), summed, mean, rstd


def launch_forward(
    runner: Runner,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The norm of x + residual in `dtype`, that sum, and each row's mean and reciprocal deviation.

    The sum has shape [0] without a residual, and the mean unless `centered`.
    """
    normed, summed, mean, rstd = forward_outputs(x, residual, centered, dtype)
    if x.numel() == 0:
        return normed, summed, mean.fill_(torch.nan), rstd.fill_(torch.nan)
    tokens, width = x.shape
    problem: Problem = {"tokens": tokens, "width": width, "bytes": summed.element_size()}
    tile = runner.choose("norm_forward", problem, forward_tiles(runner.target, tokens, width))
    runner.launch(
        norm_forward_kernel,
        ceil_div(tokens, tile.rows),
        x=strided_rows(x),
        residual=strided_rows(residual),
        weight=None if weight is None else weight.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        normed=normed,
        summed=None if residual is None else summed,
        means=mean if centered else None,
        rstds=rstd,
        tokens=tokens,
        eps=float(eps),
        weight_offset=float(weight_offset),
        WIDTH=width,
        ROWS=tile.rows,
        BLOCK=block_covering(width),
        num_warps=tile.warps,
    )
    return normed, summed, mean, rstd
