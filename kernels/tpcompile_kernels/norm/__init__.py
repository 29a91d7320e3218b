"""RMSNorm and LayerNorm with the residual add before them, and their gradients."""

# ruff: noqa: F401

from .ops import norm_backward, norm_declines, norm_forward
from .reference import norm_backward_reference, norm_forward_reference
