"""The head projection with cross-entropy on one rank's slice of the vocabulary, without all its logits."""

from tpcompile_kernels.loss.ops import (
    head_loss_backward,
    head_loss_declines,
    head_loss_forward,
    head_loss_forward_backward,
)
from tpcompile_kernels.loss.together import chunk_tokens
from tpcompile_kernels.loss.twins import (
    head_loss_backward_twin,
    head_loss_forward_backward_twin,
    head_loss_forward_twin,
)

__all__ = [
    "chunk_tokens",
    "head_loss_backward",
    "head_loss_backward_twin",
    "head_loss_declines",
    "head_loss_forward",
    "head_loss_forward_backward",
    "head_loss_forward_backward_twin",
    "head_loss_forward_twin",
]
