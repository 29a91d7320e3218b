"""The gate and up projections of a SwiGLU MLP as one GEMM, and their gradients."""

from tpcompile_kernels.mlp.ops import (
    swiglu_backward,
    swiglu_backward_input,
    swiglu_backward_weight,
    swiglu_declines,
    swiglu_forward,
)
from tpcompile_kernels.mlp.twins import (
    swiglu_backward_input_twin,
    swiglu_backward_twin,
    swiglu_backward_weight_twin,
    swiglu_forward_twin,
)

__all__ = [
    "swiglu_backward",
    "swiglu_backward_input",
    "swiglu_backward_input_twin",
    "swiglu_backward_twin",
    "swiglu_backward_weight",
    "swiglu_backward_weight_twin",
    "swiglu_declines",
    "swiglu_forward",
    "swiglu_forward_twin",
]
