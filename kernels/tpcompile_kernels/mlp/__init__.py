"""An MLP's projections with its activation in their epilogues, forward and backward."""

from tpcompile_kernels.mlp.activation import ACTIVATIONS
from tpcompile_kernels.mlp.ops import mlp_backward, mlp_backward_declines, mlp_declines, mlp_forward
from tpcompile_kernels.mlp.twins import mlp_backward_twin, mlp_forward_twin

__all__ = [
    "ACTIVATIONS",
    "mlp_backward",
    "mlp_backward_declines",
    "mlp_backward_twin",
    "mlp_declines",
    "mlp_forward",
    "mlp_forward_twin",
]
