"""Attention becomes the flash kernels, or the decode kernel if it has a few queries and no backward."""

import functools
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile.compat import ATTENTION_OPS, aten
from tpcompile_kernels import attention as kernels
from tpcompile_kernels.attention.workloads import AttentionWorkload, DecodeWorkload

from ..ir.program import erase_with_users, value_of
from ..ir.recorder import traced_size
from .attention_match import (
    AttentionMatch,
    match_sdpa,
    match_softmax,
    skip_noop_permutes,
    with_grouped_heads,
)
from .fuser import Fuser
from .matching import same, shape


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(*ATTENTION_OPS):
        with fuser.attempt("attention", node):
            _replace(fuser, with_grouped_heads(match_sdpa(node), fuser.emit))
            erase_with_users(node)
    skip_noop_permutes(fuser)
    for node in fuser.find(aten.amax.default):
        with fuser.attempt("attention", node):
            if match := match_softmax(fuser, node):
                _replace(fuser, with_grouped_heads(match, fuser.emit))


def value_size_of(q: Tensor, v: Tensor) -> Any:
    """As the workloads take it."""
    return None if same(v.shape[3], q.shape[3]) else v.shape[3]


def _mask_tensor(fuser: Fuser, match: AttentionMatch) -> fx.Node | None:
    mask, keys = match.mask, shape(match.inputs[1])[2]
    if not mask.nodes:
        return None
    make = functools.partial(fuser.emit, match.out, functools.partial(mask.as_tensor, keys), *mask.nodes)
    return fuser.share((mask.conditions, mask.biases, str(keys)), make)


def _replace(fuser: Fuser, match: AttentionMatch) -> None:
    q, k, v = map(value_of, match.inputs)
    sinks = value_of(match.sinks)
    batch, heads, q_length, head_size = q.shape
    mask, (lowest, highest), fill = _mask_tensor(fuser, match), match.mask.band.diagonals, match.mask.fill
    is_decode = match.backward is None and statically_known_true(q_length <= kernels.MAX_DECODE_QUERIES)
    fuser.require(
        match.inputs[0],
        kernels.attention_declines(q, k, v, value_of(mask), sinks),
        DecodeWorkload if is_decode else AttentionWorkload,
        training=match.backward is not None,
        batch=batch,
        heads=heads,
        kv_heads=k.shape[1],
        q_length=q_length,
        kv_length=k.shape[2],
        head_size=head_size,
        causal=highest is not None,
        window=0 if lowest is None or highest is None else traced_size(highest - lowest + 1),
        mask=match.mask.kind,
        softcap=match.softcap,
        value_size=value_size_of(q, v),
        sinks=None if sinks is None else str(sinks.dtype).removeprefix("torch."),
    )
    settings = (float(match.scale), float(match.softcap), lowest, highest, fill)
    if is_decode:
        fuser.insert(
            "attention_decode",
            lambda sinks, *xs: [kernels.attention_decode(*xs, *settings, sinks)],
            [match.sinks, *match.inputs, mask],
            [match.out],
        )
        return

    def summarise(mask: Tensor) -> Tensor:
        return kernels.attention_mask_summary(mask, q_length, lowest, highest, fill)

    def backward(sinks: Tensor | None, grad_out: Tensor, *others: Any) -> Any:
        grad_out = grad_out.reshape(batch, heads, q_length, v.shape[3])
        dq, dk, *rest = kernels.attention_backward(grad_out, *others, *settings, sinks)
        return dq, dk.mT if match.backward and match.backward.transposes_keys else dk, *rest

    key = (mask, str((q_length, lowest, highest, fill)))
    summary = mask and fuser.share(key, lambda: fuser.emit(match.out, summarise, mask))
    out, lse = fuser.insert(
        "attention_forward",
        lambda sinks, *xs: kernels.attention_forward(*xs, *settings, sinks),
        [match.sinks, *match.inputs, mask, summary],
        [match.out, None],
    )
    if match.backward:
        operands = [match.sinks, match.backward.grad_out, *match.inputs, out, lse, mask, summary]
        gradients = [*match.backward.gradients, *([match.backward.of_sinks] if match.sinks else [])]
        fuser.insert("attention_backward", backward, operands, gradients)
