"""Flash attention with masks, windows, soft caps and grouped heads, for training and for decoding."""

# ruff: noqa: F401

from .decode import MAX_DECODE_QUERIES
from .ops import (
    attention_backward,
    attention_declines,
    attention_decode,
    attention_forward,
    attention_mask_summary,
)
from .reference import (
    attention_backward_reference,
    attention_decode_reference,
    attention_forward_reference,
    attention_mask_summary_reference,
)
from .workloads import AttentionWorkload, DecodeWorkload
