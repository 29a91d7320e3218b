"""Inputs, masks and an eager reference for the attention tests."""

from dataclasses import replace

import torch
from torch.nn.functional import scaled_dot_product_attention

from tpcompile_kernels.attention.backward import launch_backward
from tpcompile_kernels.attention.decode import launch_decode
from tpcompile_kernels.attention.forward import launch_forward
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.attention.summary import launch_summary

from .support import assert_as_accurate, in_fp64, random_tensor

CAUSAL = {"highest": 0}


def inputs(
    place, dtype, *, batch=1, heads=2, kv_heads=1, q_length=40, kv_length=None, head_size=32, value_size=None
):
    """grad_out, q, k and v, stored as the projections leave them."""
    queries, keys = (batch, q_length, heads), (batch, q_length if kv_length is None else kv_length, kv_heads)
    value_size = value_size or head_size
    shapes = ((*queries, value_size), (*queries, head_size), (*keys, head_size), (*keys, value_size))
    return [random_tensor(place, dtype, *shape).transpose(1, 2) for shape in shapes]


def left_padded(length, *paddings):
    """[B, 1, L, L], as Hugging Face builds it. A padding token sees no key."""
    real = torch.arange(length) >= torch.tensor(paddings)[:, None, None, None]
    return real & torch.ones(length, length, dtype=torch.bool).tril()


def additive(visible, dtype, hidden=None):
    hidden = torch.finfo(dtype).min if hidden is None else hidden
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, hidden)


def _scoring(q, options):
    scoring = Scoring(**{"scale": q.shape[3] ** -0.5, **options})
    return scoring if scoring.mask is None else replace(scoring, mask=scoring.mask.to(q.device))


def with_kernels(runner, grad_out, q, k, v, **options):
    scoring = _scoring(q, options)
    if scoring.mask is not None:
        bounds = (scoring.lowest, scoring.highest)
        summary = launch_summary(runner, scoring.mask, q.shape[2], *bounds, scoring.fill)
        scoring = replace(scoring, summary=summary)
    out, lse = launch_forward(runner, q, k, v, scoring)
    return out, *launch_backward(runner, grad_out, q, k, v, out, lse, scoring)


def decoded(runner, q, k, v, **options):
    return launch_decode(runner, q, k, v, _scoring(q, options))


def _eager(q, k, v, scoring):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if (mask := scoring.mask) is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, scoring.fill)
    inside = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
    inside = inside if scoring.lowest is None else inside.triu(scoring.lowest)
    inside = inside if scoring.highest is None else inside.tril(scoring.highest)
    scores = scores.masked_fill(~inside, -torch.inf)
    if scoring.sinks is not None:
        return torch.cat([scores, scoring.sinks[..., None]], 3).softmax(3)[..., :-1].to(v.dtype) @ v
    empty = scores.isneginf().all(3, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(3).masked_fill(empty, 0).to(v.dtype) @ v


def with_pytorch(grad_out, q, k, v, **options):
    """PyTorch's fused op for full and causal attention, and eager ops for the rest."""
    leaves = [tensor.contiguous().detach().requires_grad_() for tensor in (q, k, v)]
    scoring = _scoring(q, options)
    if scoring.sinks is not None:  # the kernels give a gradient for each row, in fp32 or wider
        wide = torch.promote_types(q.dtype, torch.float32)
        leaves.append(scoring.sinks.to(wide).expand(q.shape[:3]).clone().requires_grad_())
        out = _eager(*leaves[:3], replace(scoring, sinks=leaves[3]))
    elif options.keys() <= {"scale", "highest"} and not scoring.highest:
        causal = scoring.highest == 0
        out = scaled_dot_product_attention(*leaves, scale=scoring.scale, is_causal=causal, enable_gqa=True)
    else:
        out = _eager(*leaves, scoring)
    return out, *torch.autograd.grad(out, leaves, grad_out)


def check(runner, tensors, **options):
    results = with_kernels(runner, *tensors, **options)
    exact = with_pytorch(*in_fp64(*tensors), **options)
    assert_as_accurate(results, with_pytorch(*tensors, **options), exact)
    return results


def check_decoded(runner, tensors, **options):
    out = decoded(runner, *tensors[1:], **options)
    exact = with_pytorch(*in_fp64(*tensors), **options)
    assert_as_accurate([out], with_pytorch(*tensors, **options)[:1], exact[:1])
    return out
