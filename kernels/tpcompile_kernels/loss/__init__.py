"""The head projection with cross-entropy on one rank's slice of the vocabulary, without all its logits."""

# ruff: noqa: F401

from tpcompile_kernels.loss.forward_backward import chunk_tokens
from tpcompile_kernels.loss.ops import (
    head_loss_backward,
    head_loss_declines,
    head_loss_forward,
    head_loss_forward_backward,
)
from tpcompile_kernels.loss.reference import (
    head_loss_backward_reference,
    head_loss_forward_backward_reference,
    head_loss_forward_reference,
)
