"""An MLP's projections with its activation in their epilogues, forward and backward."""

# ruff: noqa: F401

from tpcompile_kernels.mlp.activation import ACTIVATIONS
from tpcompile_kernels.mlp.ops import mlp_backward, mlp_backward_declines, mlp_declines, mlp_forward
from tpcompile_kernels.mlp.reference import mlp_backward_reference, mlp_forward_reference
