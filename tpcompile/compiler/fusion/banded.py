"""Where attention stays with PyTorch, replaces a dense causal or sliding-window mask by arguments.

Its kernels then skip the hidden blocks, and no tensor of the length squared is built.
"""

import contextlib
from typing import Any

from torch import Tensor, fx

from tpcompile.compat import ATTENTION_OPS
from tpcompile_kernels.flash import flash_takes_window, window_backward, window_forward

from ..ir.program import erase_with_users, named_arguments, value_of
from .attention_match import (
    MASK_ARGUMENTS,
    AttentionMatch,
    drop_mask,
    is_causal,
    match_sdpa,
    with_grouped_heads,
)
from .fuser import Fuser
from .matching import FusionDeclined


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(*ATTENTION_OPS):
        if any(map(named_arguments(node).get, MASK_ARGUMENTS)):
            with contextlib.suppress(FusionDeclined):  # the attention fusion has reported why
                _drop_mask(fuser, node, match_sdpa(node))


def _drop_mask(fuser: Fuser, node: fx.Node, match: AttentionMatch) -> None:
    left = match.mask.band.window_left
    if drop_mask(node, match) or match.mask.nodes or not is_causal(match):
        return
    if isinstance(left, int) and left >= 0 and flash_takes_window(*map(value_of, match.inputs)):
        _use_flash_window(fuser, with_grouped_heads(match, fuser.emit), left + 1)
        erase_with_users(node)


def _use_flash_window(fuser: Fuser, match: AttentionMatch, window: int) -> None:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return window_forward(q, k, v, window, match.scale)

    def backward(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *saved: Tensor) -> Any:
        out, lse, seed, offset = saved
        return window_backward(
            grad_out.reshape(q.shape), q, k, v, out, lse, seed, offset, window, match.scale
        )

    saved = fuser.replace(forward, match.inputs, [match.out, None, None, None])
    if match.backward:
        fuser.replace(backward, [match.backward.grad_out, *match.inputs, *saved], match.backward.gradients)
