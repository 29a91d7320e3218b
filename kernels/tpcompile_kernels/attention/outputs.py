"""Allocates results. The launchers, fakes and twins all call these, so their strides agree."""

import torch
from torch import Tensor


def token_major_like(tensor: Tensor) -> Tensor:
    """[B, H, L, D] stored as [B, L, H, D], which the next projection reads without a copy."""
    batch, heads, length, head_size = tensor.shape
    return tensor.new_empty((batch, length, heads, head_size)).transpose(1, 2)


def forward_outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    return token_major_like(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def backward_outputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return token_major_like(q), token_major_like(k), token_major_like(v)
