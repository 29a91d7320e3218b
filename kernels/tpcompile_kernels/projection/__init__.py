"""Up to three projections of one input as one GEMM, with bias and RoPE, and their gradients."""

# ruff: noqa: F401

from tpcompile_kernels.projection.ops import (
    projection_backward_input,
    projection_backward_weight,
    projection_declines,
    qkv_declines,
    qkv_forward,
    skinny_declines,
    skinny_forward,
)
from tpcompile_kernels.projection.reference import (
    projection_backward_input_reference,
    projection_backward_weight_reference,
    qkv_forward_reference,
    skinny_forward_reference,
)
from tpcompile_kernels.projection.tiles import MAX_SKINNY_TOKENS
