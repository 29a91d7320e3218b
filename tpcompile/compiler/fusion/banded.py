"""Attention that stays with PyTorch is told of a causal or sliding mask, in place of reading a dense one.

Its kernels then skip the hidden blocks, and nothing of the length squared is built.
"""

import contextlib
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat import ATTENTION_OPS, schema_of
from tpcompile.compiler.ir.program import named_arguments, results_of, value_of
from tpcompile_kernels.attention.flash import flash_takes_window, window_backward, window_forward

from .attention import with_grouped_heads
from .attention_sites import AttentionMatch, backend_site
from .fuser import Fuser
from .matching import FusionDeclined, readers, same, shape

_MASKS = ("attn_mask", "attn_bias")


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(*ATTENTION_OPS):
        if any(map(named_arguments(node).get, _MASKS)):
            with contextlib.suppress(FusionDeclined):  # the attention fusion has reported why
                _drop_mask(fuser, node, backend_site(node))


def _drop_mask(fuser: Fuser, node: fx.Node, site: AttentionMatch) -> None:
    (lowest, highest), queries, keys = site.mask.band, shape(site.inputs[0])[2], shape(site.inputs[1])[2]
    sees_back = lowest is None or statically_known_true(lowest <= 1 - queries)
    sees_ahead = highest is None or statically_known_true(highest >= keys - 1)
    is_causal = highest is not None and same(highest, 0) and same(queries, keys)
    if site.mask.nodes or not (sees_ahead or is_causal):
        return
    if sees_back:
        statistics = results_of(node).get(1)
        for call in (node, *(readers(statistics, ATTENTION_OPS[node.target]) if statistics else ())):
            _set_arguments(call, **dict.fromkeys(_MASKS), is_causal=not sees_ahead)
    elif (
        is_causal
        and isinstance(lowest, int)
        and lowest <= 0
        and flash_takes_window(*map(value_of, site.inputs))
    ):
        _slide(fuser, with_grouped_heads(fuser, site), 1 - lowest)
        fuser.erase(node)


def _set_arguments(node: fx.Node, **values: Any) -> None:
    for position, parameter in enumerate(schema_of(node.target).arguments):  # type: ignore[arg-type]
        if parameter.name in values and position < len(node.args):
            node.update_arg(position, values[parameter.name])
        elif parameter.name in values:
            node.update_kwarg(parameter.name, values[parameter.name])


def _slide(fuser: Fuser, site: AttentionMatch, window: int) -> None:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return window_forward(q, k, v, window, site.scale)

    def backward(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *saved: Tensor) -> Any:
        out, lse, seed, offset = saved
        return window_backward(grad_out.reshape(q.shape), q, k, v, out, lse, seed, offset, window, site.scale)

    saved = fuser.replace(forward, site.inputs, [site.out, None, None, None])
    if site.backward:
        fuser.replace(backward, [site.backward.grad_out, *site.inputs, *saved], site.backward.gradients)
