"""RMSNorm and LayerNorm with the residual add before them, and their gradients."""

from tpcompile_kernels.norm.ops import norm_backward, norm_declines, norm_forward
from tpcompile_kernels.norm.twins import norm_backward_twin, norm_forward_twin

__all__ = ["norm_backward", "norm_backward_twin", "norm_declines", "norm_forward", "norm_forward_twin"]
