"""Up to three projections of one input as one GEMM, with bias and RoPE, and their gradients."""

# ruff: noqa: F401

from .ops import (
    projection_backward_input,
    projection_backward_weight,
    projection_declines,
    qkv_declines,
    qkv_forward,
    skinny_declines,
    skinny_forward,
)
from .reference import (
    projection_backward_input_reference,
    projection_backward_weight_reference,
    qkv_forward_reference,
    skinny_forward_reference,
)
from .tiles import MAX_SKINNY_TOKENS
