"""Stands in on a CPU for the attention ops of a GPU, with the results that their meta functions promise."""

import contextlib

import torch
from torch.utils._pytree import tree_map_only

from tpcompile.compat import ATTENTION_OPS, aten

_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default


def attend(backend, q, k, v, bias=None):
    """Causal unless there is a `bias`."""
    causal = bias is None
    if backend == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)[0]
    op = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    bias = None if causal else bias.expand(*q.shape[:3], -1)
    return op(q, k, v, bias, q.requires_grad, 0.0, causal)[0]


@contextlib.contextmanager
def gpu_attention_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for forward, backward in ATTENTION_OPS.items():
            if forward is not _CPU:
                library.impl(forward, _stand_in(forward, _forward), "CPU")
                library.impl(backward, _stand_in(backward, _backward), "CPU")
        yield


def _stand_in(op, fill):
    def run(*args, **kwargs):
        promised = op(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs)
        results = tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), promised)
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        inputs = [named[name].contiguous() for name in ("query", "key", "value")]
        settings = {"is_causal": named.get("is_causal", False), "attn_mask": named.get("attn_bias")}
        fill(results, inputs, named, settings | {"dropout_p": 0.0, "scale": named.get("scale")}, args[0])
        return results

    return run


def _forward(results, inputs, named, settings, query):
    out, statistics = _CPU(*inputs, **settings)
    results[0].copy_(out)
    if results[1].numel():
        results[1].flatten(2)[..., : query.shape[2]] = statistics


def _backward(results, inputs, named, settings, grad):
    statistics = named["logsumexp"].flatten(2)[..., : grad.shape[2]].contiguous()
    gradients = ATTENTION_OPS[_CPU](grad.contiguous(), *inputs, named["out"], statistics, **settings)
    for result, gradient in zip(results, gradients, strict=False):
        result.copy_(gradient)
