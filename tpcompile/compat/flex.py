"""FlexAttention's higher-order ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import _trace_wrapped_higher_order_op  # noqa: F401  (defines flex_lib's op)
from torch._higher_order_ops.flex_attention import _permute_strides, flex_attention, flex_attention_backward

FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD = flex_attention, flex_attention_backward
# In the gradient of a score function, the gradient of indexing a captured tensor.
ZEROS_AND_SCATTER = torch.ops.flex_lib.zeros_and_scatter.default


def empty_in_order_of(like: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """Laid out as those ops lay out their results."""
    return _permute_strides(like.new_empty(shape), like.stride())
