"""Up to three projections of one input as one GEMM, with bias and RoPE, and their gradients."""

from tpcompile_kernels.projection.domain import projection_declines, qkv_declines, skinny_declines
from tpcompile_kernels.projection.ops import (
    projection_backward_input,
    projection_backward_weight,
    qkv_forward,
    skinny_forward,
)
from tpcompile_kernels.projection.reference import (
    projection_backward_input_reference,
    projection_backward_weight_reference,
    qkv_forward_reference,
    skinny_forward_reference,
)
from tpcompile_kernels.projection.tiles import MAX_SKINNY_TOKENS

__all__ = [
    "MAX_SKINNY_TOKENS",
    "projection_backward_input",
    "projection_backward_input_reference",
    "projection_backward_weight",
    "projection_backward_weight_reference",
    "projection_declines",
    "qkv_declines",
    "qkv_forward",
    "qkv_forward_reference",
    "skinny_declines",
    "skinny_forward",
    "skinny_forward_reference",
]
