"""The MLP of a mixture of experts, forward and backward, as grouped products over sorted rows."""

# ruff: noqa: F401

from .activation import FUNCTIONS, Activation
from .ops import (
    experts_backward,
    experts_backward_declines,
    experts_declines,
    experts_forward,
    experts_outer,
    experts_outer_declines,
)
from .reference import experts_backward_reference, experts_forward_reference, experts_outer_reference
