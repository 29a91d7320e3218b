"""The attention ops.

A score is `scale * q . k`, then `softcap * tanh(score / softcap)` unless `softcap` is 0. A floating
`mask` is added to it, and a false element of a bool `mask` replaces it by `fill`.

Query i sees key j only if `lowest <= j - i <= highest`, where None sets no bound. So `lowest` and `highest`
number the diagonals, as in `triu` and `tril`. With as many queries as keys, FlashAttention's `window_left`
is `-lowest` and its `window_right` is `highest`.
"""

from torch import Tensor

from tpcompile_kernels.attention import domain
from tpcompile_kernels.attention.backward import backward_outputs, launch_backward
from tpcompile_kernels.attention.decode import launch_decode
from tpcompile_kernels.attention.forward import forward_outputs, launch_forward, token_major_like
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.attention.summary import launch_summary, summary_output
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import checked_op

attention_mask_summary = checked_op(domain.summary_declines, summary_output, "attention_mask_summary")(
    launch_summary
)


@checked_op(domain.forward_declines, forward_outputs)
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


@checked_op(domain.backward_declines, backward_outputs)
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


@checked_op(domain.decode_declines, lambda q: token_major_like(q))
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
