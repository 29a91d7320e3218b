"""Where attention stays with PyTorch, replaces a dense causal or sliding-window mask by arguments.

Its kernels then skip the hidden blocks, and no tensor of the length squared is built.
"""

import contextlib
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat import ATTENTION_OPS, schema_of
from tpcompile_kernels.attention.flash import flash_takes_window, window_backward, window_forward

from ..ir.program import erase_with_users, named_arguments, results_of, value_of
from .attention import with_grouped_heads
from .attention_match import AttentionMatch, match_sdpa
from .fuser import Fuser
from .matching import FusionDeclined, readers, same, shape

_MASKS = ("attn_mask", "attn_bias")


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(*ATTENTION_OPS):
        if any(map(named_arguments(node).get, _MASKS)):
            with contextlib.suppress(FusionDeclined):  # the attention fusion has reported why
                _drop_mask(fuser, node, match_sdpa(node))


def _drop_mask(fuser: Fuser, node: fx.Node, match: AttentionMatch) -> None:
    (left, right), queries, keys = match.mask.band, shape(match.inputs[0])[2], shape(match.inputs[1])[2]
    sees_back = left is None or statically_known_true(left >= queries - 1)
    sees_ahead = right is None or statically_known_true(right >= keys - 1)
    is_causal = right is not None and same(right, 0) and same(queries, keys)
    if match.mask.nodes or not (sees_ahead or is_causal):
        return
    if sees_back:
        statistics = results_of(node).get(1)
        for call in (node, *(readers(statistics, ATTENTION_OPS[node.target]) if statistics else ())):
            _set_arguments(call, **dict.fromkeys(_MASKS), is_causal=not sees_ahead)
    elif (
        is_causal and isinstance(left, int) and left >= 0 and flash_takes_window(*map(value_of, match.inputs))
    ):
        _use_flash_window(fuser, with_grouped_heads(fuser, match), left + 1)
        erase_with_users(node)


def _set_arguments(node: fx.Node, **values: Any) -> None:
    for position, parameter in enumerate(schema_of(node.target).arguments):  # type: ignore[arg-type]
        if parameter.name in values and position < len(node.args):
            node.update_arg(position, values[parameter.name])
        elif parameter.name in values:
            node.update_kwarg(parameter.name, values[parameter.name])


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
