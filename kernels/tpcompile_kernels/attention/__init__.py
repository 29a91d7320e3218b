"""Flash attention: causal or full, with grouped heads and any lengths."""

from tpcompile_kernels.attention.ops import attention_backward, attention_declines, attention_forward
from tpcompile_kernels.attention.twins import attention_backward_twin, attention_forward_twin

__all__ = [
    "attention_backward",
    "attention_backward_twin",
    "attention_declines",
    "attention_forward",
    "attention_forward_twin",
]
