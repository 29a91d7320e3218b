"""Allocates results. The launchers, fakes and references all call these, so their strides agree."""

import torch
from torch import Tensor

from tpcompile_kernels.attention.spans import GRANULE, SPAN_FIELDS


def token_major_like(tensor: Tensor) -> Tensor:
    """[B, H, L, D] stored as [B, L, H, D], which the next projection reads without a copy."""
    batch, heads, length, head_size = tensor.shape
    return tensor.new_empty((batch, length, heads, head_size)).transpose(1, 2)


def forward_outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    return token_major_like(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def backward_outputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return token_major_like(q), token_major_like(k), token_major_like(v)


def granules(length: int) -> int:
    return (length + GRANULE.value - 1) // GRANULE.value


def summary_shape(mask: Tensor, q_length: int) -> tuple[int, int, int]:
    batch, heads, _, kv_length = mask.shape
    records = granules(q_length) + granules(kv_length)
    return batch, heads, records * SPAN_FIELDS.value + granules(q_length) * GRANULE.value


def summary_output(mask: Tensor, q_length: int) -> Tensor:
    return mask.new_empty(summary_shape(mask, q_length), dtype=torch.int32)
