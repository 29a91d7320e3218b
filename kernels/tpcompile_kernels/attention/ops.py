"""The attention ops and their domain.

A score is `scale * q . k`, then `softcap * tanh(score / softcap)` unless `softcap` is 0. A floating
`mask` is added to it, and a false element of a bool `mask` replaces it by `fill`.

Query i sees key j only if `lowest <= j - i <= highest`, where None sets no bound. So `lowest` and `highest`
number the diagonals, as in `triu` and `tril`. With as many queries as keys, FlashAttention's `window_left`
is `-lowest` and its `window_right` is `highest`.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..domain import DTYPES, Size, companion_declines, shape_declines, tensors_decline
from ..runtime import Runner
from ..runtime.ops import checked_op
from .backward import backward_outputs, launch_backward
from .decode import MAX_DECODE_QUERIES, launch_decode
from .forward import forward_outputs, launch_forward, token_major_like
from .scoring import Scoring
from .summary import launch_summary, summary_output, summary_shape

MIN_HEAD_SIZE = 16
MAX_HEAD_SIZE = 256


def attention_declines(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> str | None:
    """Why the ops cannot take these tensors, or None. It may guard on head counts and size only."""
    if reason := tensors_decline(4, q=q, k=k, v=v):
        return reason
    batch, heads, _, head_size = q.shape
    _, kv_heads, kv_length, _ = k.shape
    if not MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE:
        return f"head size {head_size} is outside {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}"
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"{heads} query heads are not a multiple of {kv_heads} key heads"
    kv_shape = (batch, kv_heads, kv_length, head_size)
    reason = shape_declines("k", k, kv_shape) or shape_declines("v", v, kv_shape)
    return reason or (None if mask is None else _mask_declines(mask, q, kv_length))


def _fails_to_broadcast(size: Size, wanted: Size) -> bool:
    return statically_known_true(size != 1) and statically_known_true(size != wanted)


def _mask_declines(mask: Tensor, q: Tensor, kv_length: Size) -> str | None:
    if reason := summary_declines(mask, q.shape[2]):
        return reason
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return f"mask is {mask.dtype}, not bool, float32 or the dtype of q"
    if mask.device != q.device:
        return f"mask is on {mask.device} but q is on {q.device}"
    if any(map(_fails_to_broadcast, mask.shape[:2], q.shape[:2])):
        return f"mask has shape {list(mask.shape)}, which does not broadcast to {[*q.shape[:3], kv_length]}"
    return shape_declines("mask", mask, (*mask.shape[:3], kv_length))


def summary_declines(mask: Tensor, q_length: Size) -> str | None:
    if mask.layout != torch.strided or mask.is_nested:
        return "mask is not a dense tensor"
    if mask.ndim != 4:
        return f"mask has {mask.ndim} dimensions, not 4"
    if mask.dtype not in (torch.bool, *DTYPES):
        return f"mask is {mask.dtype}, not bool, bfloat16, float16 or float32"
    if statically_known_true(q_length < 0) or _fails_to_broadcast(mask.shape[2], q_length):
        return f"mask has {mask.shape[2]} rows for {q_length} queries"
    return None


def forward_declines(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, summary: Tensor | None
) -> str | None:
    if reason := attention_declines(q, k, v, mask):
        return reason
    if mask is None:
        return None if summary is None else "there is a summary but no mask"
    if summary is None:
        return "a mask needs its summary: pass the result of attention_mask_summary"
    return companion_declines("summary", summary, summary_shape(mask, q.shape[2]), torch.int32, q.device)


def backward_declines(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
) -> str | None:
    return (
        forward_declines(q, k, v, mask, summary)
        or companion_declines("grad_out", grad_out, q.shape, q.dtype, q.device)
        or companion_declines("out", out, q.shape, q.dtype, q.device)
        or companion_declines("lse", lse, q.shape[:3], torch.float32, q.device)
    )


def decode_declines(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    reason = attention_declines(q, k, v, mask)
    if reason is None and statically_known_true(q.shape[2] > MAX_DECODE_QUERIES):
        return f"{q.shape[2]} queries are more than {MAX_DECODE_QUERIES}: use attention_forward"
    return reason


attention_mask_summary = checked_op(summary_declines, summary_output, "attention_mask_summary")(
    launch_summary
)


@checked_op(forward_declines, forward_outputs)
def attention_forward(
    runner: Runner,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    scale: float,
    softcap: float,
    lowest: int | None,
    highest: int | None,
    fill: float,
) -> tuple[Tensor, Tensor]:
    """softmax(scores) @ v, and the base-2 log-sum-exp of each row's scores less the row's largest bias.

    q is [B, H, Lq, D], k and v are [B, Hkv, Lk, D], and `mask` is [B or 1, H or 1, Lq or 1, Lk].
    A row whose scores are all -inf gives zeros.
    """
    scoring = Scoring(mask, summary, scale, softcap, lowest, highest, fill)
    return launch_forward(runner, q, k, v, scoring)


@checked_op(backward_declines, backward_outputs)
def attention_backward(
    runner: Runner,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    scale: float,
    softcap: float,
    lowest: int | None,
    highest: int | None,
    fill: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, given the results of `attention_forward`. Deterministic."""
    scoring = Scoring(mask, summary, scale, softcap, lowest, highest, fill)
    return launch_backward(runner, grad_out, q, k, v, out, lse, scoring)


@checked_op(decode_declines, lambda q: token_major_like(q))
def attention_decode(
    runner: Runner,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    lowest: int | None,
    highest: int | None,
    fill: float,
) -> Tensor:
    """The output of `attention_forward` for at most `MAX_DECODE_QUERIES` queries, split along the cache."""
    scoring = Scoring(mask, None, scale, softcap, lowest, highest, fill)
    return launch_decode(runner, q, k, v, scoring)
