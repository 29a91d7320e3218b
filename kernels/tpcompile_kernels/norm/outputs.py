"""Allocates results, all contiguous. Launchers, fakes and references share these, so they agree."""

import torch
from torch import Tensor

from tpcompile_kernels.domain import Size


def _vector(like: Tensor, size: Size) -> Tensor:
    return like.new_empty((size,), dtype=torch.promote_types(like.dtype, torch.float32))


def forward_outputs(
    x: Tensor, residual: Tensor | None, centered: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if residual is None:
        summed = x.new_empty((0,))
    else:
        summed = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    mean, rstd = _vector(summed, x.shape[0] if centered else 0), _vector(summed, x.shape[0])
    return x.new_empty(x.shape, dtype=dtype), summed, mean, rstd


def gradients(summed: Tensor, weight: Tensor | None, has_bias: bool) -> tuple[Tensor, Tensor, Tensor]:
    width = summed.shape[1]
    grad_weight = _vector(summed, 0 if weight is None else width)
    return summed.new_empty(summed.shape), grad_weight, _vector(summed, width if has_bias else 0)
