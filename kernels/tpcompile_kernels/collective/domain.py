"""Why the collective ops cannot take some tensors. Nothing here adds a guard on a symbolic size.

A reason may hold on one rank alone, so the ranks must agree before any of them uses an op.
"""

from collections.abc import Sequence

from torch import Tensor

from tpcompile_kernels.collective.buffer import MAX_RANKS
from tpcompile_kernels.domain import shape_declines, tensors_decline
from tpcompile_kernels.norm import norm_declines
from tpcompile_kernels.projection.domain import companions_decline, projection_declines
from tpcompile_kernels.projection.main_loop import MAX_PROJECTIONS


def _ranks_decline(ranks: int) -> str | None:
    return None if 1 <= ranks <= MAX_RANKS else f"there are {ranks} ranks, not 1 to {MAX_RANKS}"


def all_reduce_declines(x: Tensor, ranks: int) -> str | None:
    return _ranks_decline(ranks) or tensors_decline(x.ndim, x=x)


def all_reduce_norm_declines(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, ranks: int
) -> str | None:
    return _ranks_decline(ranks) or norm_declines(x, residual, weight, bias)


def all_gather_gemm_declines(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], ranks: int
) -> str | None:
    return (
        _ranks_decline(ranks)
        or projection_declines(x, weights)
        or companions_decline(weights, biases, None, None)
    )


def reduce_scatter_declines(x: Tensor, ranks: int) -> str | None:
    return _ranks_decline(ranks) or tensors_decline(3, x=x) or shape_declines("x", x, (ranks, *x.shape[1:]))


def gemm_reduce_scatter_declines(xs: Sequence[Tensor], weights: Sequence[Tensor], ranks: int) -> str | None:
    if len(xs) != len(weights) or not 1 <= len(xs) <= MAX_PROJECTIONS:
        return f"there are {len(xs)} xs and {len(weights)} weights, not 1 to {MAX_PROJECTIONS} pairs"
    if reason := _ranks_decline(ranks) or tensors_decline(3, **{f"xs[{i}]": x for i, x in enumerate(xs)}):
        return reason
    for index, (x, weight) in enumerate(zip(xs, weights, strict=True)):
        if reason := (
            shape_declines(f"xs[{index}]", x, (ranks, xs[0].shape[1], x.shape[2]))
            or projection_declines(x[0], [weight])
            or shape_declines(f"weights[{index}]", weight, (weights[0].shape[0], x.shape[2]))
        ):
            return reason
    return None
