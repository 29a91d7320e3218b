"""The attention ops and their fakes.

A score is `scale * q . k`, then `softcap * tanh(score / softcap)` unless `softcap` is 0. A floating
`mask` is added to it, and a false element of a bool `mask` replaces it by `fill`. A key is excluded
unless its index minus the query's lies from `lowest` to `highest`, where None sets no bound.
"""

from torch import Tensor

from tpcompile_kernels.attention.backward import launch_backward
from tpcompile_kernels.attention.decode import launch_decode
from tpcompile_kernels.attention.domain import (
    backward_declines,
    decode_declines,
    forward_declines,
    summary_declines,
)
from tpcompile_kernels.attention.forward import launch_forward
from tpcompile_kernels.attention.outputs import (
    backward_outputs,
    forward_outputs,
    summary_output,
    token_major_like,
)
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.attention.summary import launch_summary
from tpcompile_kernels.domain import require
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import kernel_op


@kernel_op
def attention_mask_summary(
    runner: Runner, mask: Tensor, q_length: int, lowest: int | None, highest: int | None, fill: float
) -> Tensor:
    """Where `mask` hides or alters scores. It serves every call with this mask, these bounds and `fill`."""
    require("attention_mask_summary", summary_declines(mask, q_length))
    return launch_summary(runner, mask, q_length, lowest, highest, fill)


@attention_mask_summary.register_fake
def _fake_summary(mask: Tensor, q_length: int, *_: object) -> Tensor:
    require("attention_mask_summary", summary_declines(mask, q_length))
    return summary_output(mask, q_length)


@kernel_op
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
    require("attention_forward", forward_declines(q, k, v, mask, summary))
    scoring = Scoring(mask, summary, scale, softcap, lowest, highest, fill)
    return launch_forward(runner, q, k, v, scoring)


@attention_forward.register_fake
def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, summary: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    require("attention_forward", forward_declines(q, k, v, mask, summary))
    return forward_outputs(q)


@kernel_op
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
    require("attention_backward", backward_declines(grad_out, q, k, v, out, lse, mask, summary))
    scoring = Scoring(mask, summary, scale, softcap, lowest, highest, fill)
    return launch_backward(runner, grad_out, q, k, v, out, lse, scoring)


@attention_backward.register_fake
def _fake_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    require("attention_backward", backward_declines(grad_out, q, k, v, out, lse, mask, summary))
    return backward_outputs(q, k, v)


@kernel_op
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
    require("attention_decode", decode_declines(q, k, v, mask))
    scoring = Scoring(mask, None, scale, softcap, lowest, highest, fill)
    return launch_decode(runner, q, k, v, scoring)


@attention_decode.register_fake
def _fake_decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: object) -> Tensor:
    require("attention_decode", decode_declines(q, k, v, mask))
    return token_major_like(q)
