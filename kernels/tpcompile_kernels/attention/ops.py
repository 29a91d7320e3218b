"""The attention ops and their domain.

A score is `scale * q . k`, then `softcap * tanh(score / softcap)` unless `softcap` is 0. A floating
`mask` is added to it, and a false element of a bool `mask` replaces it by `fill`.

Query i sees key j only if `lowest <= j - i <= highest`, where None sets no bound. So `lowest` and `highest`
number the diagonals, as in `triu` and `tril`. With as many queries as keys, FlashAttention's `window_left`
is `-lowest` and its `window_right` is `highest`.

A sink is one more score in a row's softmax, with no value, so that the row's weights sum to less than 1.
`sinks` is [B or 1, H or 1, Lq or 1], and is neither scaled, capped nor masked.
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


def attention_declines(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None
) -> str | None:
    """Why the ops cannot take these tensors, or None. It may guard on head counts and size only."""
    if reason := tensors_decline(4, q=q, k=k, v=v):
        return reason
    batch, heads, _, head_size = q.shape
    _, kv_heads, kv_length, _ = k.shape
    for name, size in (("head size", head_size), ("value size", v.shape[3])):
        if not MIN_HEAD_SIZE <= size <= MAX_HEAD_SIZE:
            return f"{name} {size} is outside {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}"
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"{heads} query heads are not a multiple of {kv_heads} key heads"
    return (
        shape_declines("k", k, (batch, kv_heads, kv_length, head_size))
        or shape_declines("v", v, (batch, kv_heads, kv_length, v.shape[3]))
        or (None if mask is None else _mask_declines(mask, q, kv_length))
        or (None if sinks is None else _sinks_decline(sinks, q))
    )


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


def _sinks_decline(sinks: Tensor, q: Tensor) -> str | None:
    if reason := tensors_decline(3, sinks=sinks):
        return reason
    if sinks.device != q.device:
        return f"sinks is on {sinks.device} but q is on {q.device}"
    if any(map(_fails_to_broadcast, sinks.shape, q.shape)):
        return f"sinks has shape {list(sinks.shape)}, which does not broadcast to {list(q.shape[:3])}"
    return None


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
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, summary: Tensor | None, sinks: Tensor | None = None
) -> str | None:
    if reason := attention_declines(q, k, v, mask, sinks):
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
    sinks: Tensor | None = None,
) -> str | None:
    out_shape = (*q.shape[:3], *v.shape[3:])
    return (
        forward_declines(q, k, v, mask, summary, sinks)
        or companion_declines("grad_out", grad_out, out_shape, q.dtype, q.device)
        or companion_declines("out", out, out_shape, q.dtype, q.device)
        or companion_declines("lse", lse, q.shape[:3], torch.float32, q.device)
    )


def decode_declines(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None = None
) -> str | None:
    reason = attention_declines(q, k, v, mask, sinks)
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
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """softmax(scores) @ v, and the base-2 log-sum-exp of each row's scores less the row's largest bias.

    q is [B, H, Lq, D], k [B, Hkv, Lk, D], v [B, Hkv, Lk, Dv], and `mask` [B or 1, H or 1, Lq or 1, Lk].
    A row whose scores are all -inf gives zeros.
    """
    scoring = Scoring(mask, summary, scale, softcap, lowest, highest, fill, sinks)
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
    sinks: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of q, k and v, given the results of `attention_forward`. Deterministic.

    With `sinks`, a fourth is the gradient of each row's sink, as [B, H, Lq] in fp32.
    """
    scoring = Scoring(mask, summary, scale, softcap, lowest, highest, fill, sinks)
    return launch_backward(runner, grad_out, q, k, v, out, lse, scoring)


@checked_op(decode_declines, lambda q, v: token_major_like(q, v))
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
    sinks: Tensor | None = None,
) -> Tensor:
    """The output of `attention_forward` for at most `MAX_DECODE_QUERIES` queries, split along the cache."""
    scoring = Scoring(mask, None, scale, softcap, lowest, highest, fill, sinks)
    return launch_decode(runner, q, k, v, scoring)
