"""The head projection with cross-entropy on one rank's slice of the vocabulary, without all its logits."""

# ruff: noqa: F401

from .forward_backward import chunk_tokens
from .ops import head_loss_backward, head_loss_declines, head_loss_forward, head_loss_forward_backward
from .reference import (
    head_loss_backward_reference,
    head_loss_forward_backward_reference,
    head_loss_forward_reference,
)
