"""An MLP's projections with its activation in their epilogues, forward and backward."""

# ruff: noqa: F401

from .activation import ACTIVATIONS
from .ops import mlp_backward, mlp_backward_declines, mlp_declines, mlp_forward
from .reference import mlp_backward_reference, mlp_forward_reference
