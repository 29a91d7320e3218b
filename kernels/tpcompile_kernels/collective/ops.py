"""The collective ops and their fakes.

Each ends with the same arguments: the name of a registered group, its size, and `after`. Each
returns a token last. Passing that as the next op's `after` keeps a compiler from reordering the two.
"""

import torch
from torch import Tensor

from tpcompile_kernels.collective import domain, outputs
from tpcompile_kernels.collective.gather import launch_all_gather_gemm
from tpcompile_kernels.collective.peers import Peers, group_named
from tpcompile_kernels.collective.reduce import launch_all_reduce, launch_all_reduce_norm
from tpcompile_kernels.collective.scatter import launch_gemm_reduce_scatter, launch_reduce_scatter
from tpcompile_kernels.domain import DTYPES, require
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import kernel_op


def _peers(group: str, ranks: int, x: Tensor) -> Peers:
    peers = group_named(group)
    if (peers.ranks, peers.device) != (ranks, x.device):
        raise ValueError(
            f"group {group!r} has {peers.ranks} ranks on {peers.device}, "
            f"but the call is for {ranks} on {x.device}"
        )
    return peers


@kernel_op
def all_reduce(
    runner: Runner, x: Tensor, group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sum of every rank's x, with the same bits on all."""
    require("all_reduce", domain.all_reduce_declines(x, ranks))
    return launch_all_reduce(runner, _peers(group, ranks, x), x), outputs.token(x)


@all_reduce.register_fake
def _fake_all_reduce(x: Tensor, group: str, ranks: int, after: Tensor | None) -> tuple[Tensor, Tensor]:
    require("all_reduce", domain.all_reduce_declines(x, ranks))
    return x.new_empty(x.shape), outputs.token(x)


def _check_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    ranks: int,
) -> None:
    require("all_reduce_norm", domain.all_reduce_norm_declines(x, residual, weight, bias, ranks))
    require("all_reduce_norm", None if dtype in DTYPES else f"{dtype} is not bfloat16, float16 or float32")


@kernel_op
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
    _check_norm(x, residual, weight, bias, dtype, ranks)
    results = launch_all_reduce_norm(
        runner, _peers(group, ranks, x), x, residual, weight, bias, eps, centered, weight_offset, dtype
    )
    return *results, outputs.token(x)


@all_reduce_norm.register_fake
def _fake_all_reduce_norm(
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
    _check_norm(x, residual, weight, bias, dtype, ranks)
    return *outputs.norm_outputs(x, residual, centered, dtype), outputs.token(x)


@kernel_op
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
    require("all_gather_gemm", domain.all_gather_gemm_declines(x, weights, biases, ranks))
    return *launch_all_gather_gemm(runner, _peers(group, ranks, x), x, weights, biases, keep), outputs.token(
        x
    )


@all_gather_gemm.register_fake
def _fake_all_gather_gemm(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    keep: bool,
    group: str,
    ranks: int,
    after: Tensor | None,
) -> tuple[list[Tensor], Tensor, Tensor]:
    require("all_gather_gemm", domain.all_gather_gemm_declines(x, weights, biases, ranks))
    return *outputs.gather_outputs(x, weights, ranks, keep), outputs.token(x)


@kernel_op
def gemm_reduce_scatter(
    runner: Runner, xs: list[Tensor], weights: list[Tensor], group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's `[rows, N]` of the sum, over ranks and pairs, of `[ranks, rows, K] @ [N, K].T`."""
    require("gemm_reduce_scatter", domain.gemm_reduce_scatter_declines(xs, weights, ranks))
    return launch_gemm_reduce_scatter(runner, _peers(group, ranks, xs[0]), xs, weights), outputs.token(xs[0])


@gemm_reduce_scatter.register_fake
def _fake_gemm_reduce_scatter(
    xs: list[Tensor], weights: list[Tensor], group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    require("gemm_reduce_scatter", domain.gemm_reduce_scatter_declines(xs, weights, ranks))
    return outputs.scatter_output(xs, weights), outputs.token(xs[0])


@kernel_op
def reduce_scatter(
    runner: Runner, x: Tensor, group: str, ranks: int, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's `[rows, N]` of the sum of every rank's `[ranks, rows, N]`. Peers may fuse their GEMM."""
    require("reduce_scatter", domain.reduce_scatter_declines(x, ranks))
    return launch_reduce_scatter(runner, _peers(group, ranks, x), x), outputs.token(x)


@reduce_scatter.register_fake
def _fake_reduce_scatter(x: Tensor, group: str, ranks: int, after: Tensor | None) -> tuple[Tensor, Tensor]:
    require("reduce_scatter", domain.reduce_scatter_declines(x, ranks))
    return x.new_empty(x.shape[1:]), outputs.token(x)


@torch.library.custom_op("tpcompile_kernels::retire", mutates_args=["token"])
def retire(token: Tensor) -> None:
    """Ends a chain. It counts as a write, so that no compiler drops the calls before it."""
