"""RMSNorm and LayerNorm with the residual add before them, and their gradients."""

from tpcompile_kernels.norm.ops import norm_backward, norm_declines, norm_forward
from tpcompile_kernels.norm.reference import norm_backward_reference, norm_forward_reference

__all__ = [
    "norm_backward",
    "norm_backward_reference",
    "norm_declines",
    "norm_forward",
    "norm_forward_reference",
]
