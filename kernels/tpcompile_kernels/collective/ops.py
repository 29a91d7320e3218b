"""The collective ops.

Each ends with the same arguments: the name of a registered group, its size, and `after`. Each
returns a token last. Passing that as the next op's `after` keeps a compiler from reordering the two.
"""

import torch
from torch import Tensor

from tpcompile_kernels.collective import domain
from tpcompile_kernels.collective.gather import launch_all_gather_gemm
from tpcompile_kernels.collective.outputs import gather_outputs, norm_outputs, scatter_output, token
from tpcompile_kernels.collective.peers import Peers, group_named
from tpcompile_kernels.collective.reduce import launch_all_reduce, launch_all_reduce_norm
from tpcompile_kernels.collective.scatter import launch_gemm_reduce_scatter, launch_reduce_scatter
from tpcompile_kernels.domain import dtype_declines
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import checked_op


def _peers(group: str, ranks: int, x: Tensor) -> Peers:
    peers = group_named(group)
    if (peers.ranks, peers.device) != (ranks, x.device):
        raise ValueError(
            f"group {group!r} has {peers.ranks} ranks on {peers.device}, "
            f"but the call is for {ranks} on {x.device}"
        )
    return peers


@checked_op(domain.all_reduce_declines, lambda x: (x.new_empty(x.shape), token(x)))
def all_reduce(
    runner: Runner, x: Tensor, group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sum of every rank's x, with the same bits on all."""
    return launch_all_reduce(runner, _peers(group, ranks, x), x), token(x)


@checked_op(
    lambda x, residual, weight, bias, dtype, ranks: (
        domain.all_reduce_norm_declines(x, residual, weight, bias, ranks) or dtype_declines(dtype)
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
    domain.all_gather_gemm_declines,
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


@checked_op(
    domain.gemm_reduce_scatter_declines, lambda xs, weights: (scatter_output(xs, weights), token(xs[0]))
)
def gemm_reduce_scatter(
    runner: Runner, xs: list[Tensor], weights: list[Tensor], group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's `[rows, N]` of the sum, over ranks and pairs, of `[ranks, rows, K] @ [N, K].T`."""
    return launch_gemm_reduce_scatter(runner, _peers(group, ranks, xs[0]), xs, weights), token(xs[0])


@checked_op(domain.reduce_scatter_declines, lambda x: (x.new_empty(x.shape[1:]), token(x)))
def reduce_scatter(
    runner: Runner, x: Tensor, group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's `[rows, N]` of the sum of every rank's `[ranks, rows, N]`. Peers may fuse their GEMM."""
    return launch_reduce_scatter(runner, _peers(group, ranks, x), x), token(x)


@torch.library.custom_op("tpcompile_kernels::retire", mutates_args=["token"])
def retire(token: Tensor) -> None:
    """Ends a chain. It counts as a write, so that no compiler drops the calls before it."""
