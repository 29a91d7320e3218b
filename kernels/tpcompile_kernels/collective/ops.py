"""The collective ops and their domain.

Each op ends with the same arguments: the name of a registered group, its size, and `after`. Each
returns a token last. Passing that as the next op's `after` keeps a compiler from reordering the two.

A reason to decline may hold on one rank alone, so the ranks must agree before any of them uses an op.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..domain import dtype_declines, shape_declines, tensors_decline
from ..norm import norm_declines
from ..projection.main_loop import MAX_PROJECTIONS
from ..projection.ops import companions_decline, projection_declines
from ..runtime import Runner
from ..runtime.ops import checked_op
from .buffer import MAX_RANKS
from .gather import launch_all_gather_gemm
from .outputs import gather_outputs, norm_outputs, scatter_output, token
from .peers import Peers, group_named
from .reduce import launch_all_reduce, launch_all_reduce_norm
from .scatter import launch_gemm_reduce_scatter, launch_reduce_scatter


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


def _peers(group: str, ranks: int, x: Tensor) -> Peers:
    peers = group_named(group)
    if (peers.ranks, peers.device) != (ranks, x.device):
        raise ValueError(
            f"group {group!r} has {peers.ranks} ranks on {peers.device}, "
            f"but the call is for {ranks} on {x.device}"
        )
    return peers


@checked_op(all_reduce_declines, lambda x: (x.new_empty(x.shape), token(x)))
def all_reduce(
    runner: Runner, x: Tensor, group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sum of every rank's x, with the same bits on all."""
    return launch_all_reduce(runner, _peers(group, ranks, x), x), token(x)


@checked_op(
    lambda x, residual, weight, bias, dtype, ranks: (
        all_reduce_norm_declines(x, residual, weight, bias, ranks) or dtype_declines(dtype)
    ),
    lambda x, residual, centered, dtype: (*norm_outputs(x, residual, centered, dtype), token(x)),
)
def all_reduce_norm(
    runner: Runner,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
    group: str,
    ranks: int,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`norm_forward` of the reduced x. Without a residual, its second result is the reduced x."""
    results = launch_all_reduce_norm(
        runner, _peers(group, ranks, x), x, residual, weight, bias, eps, centered, weight_offset, dtype
    )
    return *results, token(x)


@checked_op(
    all_gather_gemm_declines,
    lambda x, weights, ranks, keep: (*gather_outputs(x, weights, ranks, keep), token(x)),
)
def all_gather_gemm(
    runner: Runner,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    keep: bool,
    group: str,
    ranks: int,
    after: Tensor | None,
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Gathers x `[rows, K]`, and multiplies it with each weight `[N, K]`, giving `[ranks, rows, N]`.

    The second result is the gathered `[ranks, rows, K]` if `keep`, and else has shape [0].
    """
    return *launch_all_gather_gemm(runner, _peers(group, ranks, x), x, weights, biases, keep), token(x)


@checked_op(gemm_reduce_scatter_declines, lambda xs, weights: (scatter_output(xs, weights), token(xs[0])))
def gemm_reduce_scatter(
    runner: Runner, xs: list[Tensor], weights: list[Tensor], group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's `[rows, N]` of the sum, over ranks and pairs, of `[ranks, rows, K] @ [N, K].T`."""
    return launch_gemm_reduce_scatter(runner, _peers(group, ranks, xs[0]), xs, weights), token(xs[0])


@checked_op(reduce_scatter_declines, lambda x: (x.new_empty(x.shape[1:]), token(x)))
def reduce_scatter(
    runner: Runner, x: Tensor, group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's `[rows, N]` of the sum of every rank's `[ranks, rows, N]`. Peers may fuse their GEMM."""
    return launch_reduce_scatter(runner, _peers(group, ranks, x), x), token(x)


@torch.library.custom_op("tpcompile_kernels::retire", mutates_args=["token"])
def retire(token: Tensor) -> None:
    """Ends a chain. It counts as a write, so that no compiler drops the calls before it."""
