"""Allocates results, all contiguous. Launchers, fakes and references share these, so they agree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..norm.forward import forward_outputs


def token(like: Tensor) -> Tensor:
    """Holds nothing. It only makes the op that takes it depend on the op that returned it."""
    return like.new_empty((0,))


def gather_outputs(
    x: Tensor, weights: Sequence[Tensor], ranks: int, keep: bool
) -> tuple[list[Tensor], Tensor]:
    products = [x.new_empty((ranks, x.shape[0], weight.shape[0])) for weight in weights]
    return products, x.new_empty((ranks, *x.shape) if keep else (0,))


def scatter_output(xs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    return xs[0].new_empty((xs[0].shape[1], weights[0].shape[0]))


def norm_outputs(
    x: Tensor, residual: Tensor | None, centered: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Without a residual the sum is the reduced tensor, which backward finds nowhere else."""
    return forward_outputs(x, x if residual is None else residual, centered, dtype)
