"""The ops in plain PyTorch. A reference is given every rank's input, and does not communicate."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..norm import norm_forward_reference
from ..precision import widened
from ..projection.reference import project


def all_reduce_reference(x_by_rank: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, map(widened, x_by_rank)).to(x_by_rank[0].dtype, copy=True).contiguous()


def all_reduce_norm_reference(
    x_by_rank: Sequence[Tensor],
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = all_reduce_reference(x_by_rank)
    normed, summed, mean, rstd = norm_forward_reference(
        x, residual, weight, bias, eps, centered, weight_offset, dtype
    )
    return normed, x if residual is None else summed, mean, rstd


def all_gather_gemm_reference(
    x_by_rank: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None], keep: bool
) -> tuple[list[Tensor], Tensor]:
    x = torch.stack(list(x_by_rank))
    products = [project(x, weight, bias).to(x.dtype) for weight, bias in zip(weights, biases, strict=True)]
    return products, x if keep else x.new_empty((0,))


def reduce_scatter_reference(x_by_rank: Sequence[Tensor], rank: int) -> Tensor:
    return all_reduce_reference([x[rank] for x in x_by_rank])


def gemm_reduce_scatter_reference(
    xs_by_rank: Sequence[Sequence[Tensor]], weights_by_rank: Sequence[Sequence[Tensor]], rank: int
) -> Tensor:
    """Each rank's partial sum is rounded once to cross the link."""
    partials = []
    for xs, weights in zip(xs_by_rank, weights_by_rank, strict=True):
        products = [project(x[rank], weight, None) for x, weight in zip(xs, weights, strict=True)]
        partials.append(functools.reduce(torch.add, products).to(xs[0].dtype))
    return all_reduce_reference(partials)
