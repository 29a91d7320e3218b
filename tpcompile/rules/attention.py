"""Attention splits by batch and by head. PyTorch's ops need all positions, and ours can split the queries."""

from typing import Any

import torch

from tpcompile.blockwise.ops import BLOCKWISE, BLOCKWISE_BACKWARD
from tpcompile.compat import ATTENTION_OPS
from tpcompile.layout.sizes import divide
from tpcompile.shards import spans_of

from .call import Call, shape_of, size_of
from .local import Local
from .rule import Labels, Rule, rule, trailing

# Query heads are KV heads times group members, so a rank's queries always find their keys.
_QUERY = ["batch", ["kv_head", "member"], None, None]
_KEY: list[Any] = ["batch", "kv_head", None, None]
_ROLES: dict[str, list[Any]] = {
    **dict.fromkeys(["query", "out", "grad_out", "grad_out_", "logsumexp"], _QUERY),
    **dict.fromkeys(["key", "value"], _KEY),
}


def _labels(name: str, tensor: Any) -> Labels:
    if not isinstance(tensor, torch.Tensor) or 0 in shape_of(tensor):
        return None
    if name in ("attn_mask", "attn_bias"):
        return trailing(_QUERY, tensor)
    return _ROLES[name][: tensor.ndim] if name in _ROLES else None


def _run_on_dense_rows(local: Local) -> Any:
    """The kernels take a head's features to be adjacent, and the CPU's does not check."""
    heads = {name: x for name, x in local.call.named.items() if name in _ROLES and x.ndim == 4}
    return local.call.run(**{name: x.contiguous() for name, x in heads.items() if size_of(x.stride(-1)) != 1})


@rule(*ATTENTION_OPS, *ATTENTION_OPS.values())
def attention(call: Call) -> Rule | None:
    query, key, value = (shape_of(call.named[name]) for name in ("query", "key", "value"))
    members = divide(query[1], key[1]) if len(query) == 4 and key[:2] == value[:2] else None
    if members is None or 0 in (*query, *key):
        return None
    results = ["out", "logsumexp"] if call.op in ATTENTION_OPS else ["query", "key", "value", "attn_bias"]
    results += [""] * len(call.results)
    return Rule.of(
        call,
        [_labels(name, tensor) for name, tensor in call.named.items() if isinstance(tensor, torch.Tensor)],
        [_labels(name, result) for name, result in zip(results, call.results, strict=False)],
        sizes={"kv_head": key[1], "member": members},
        local=_run_on_dense_rows,
        is_contraction=True,
    )


def _run_on_own_queries(local: Local) -> Any:
    layout = local.strategy.operands[0]  # the queries, or the gradient of the output
    return local.call.run(spans=spans_of(layout, 2, local.rank))


@rule(BLOCKWISE, BLOCKWISE_BACKWARD)
def blockwise(call: Call) -> Rule | None:
    query, key = shape_of(call.named["q"]), shape_of(call.named["k"])
    if (members := divide(query[1], key[1])) is None or 0 in (*query, *key):
        return None
    by_query: list[Any] = [*_QUERY[:2], "query", None]
    statistics, inputs = by_query[:3], [by_query, _KEY, _KEY]
    operands = [*inputs, *[by_query] * len(call.named["terms"])]
    return Rule.of(
        call,
        operands if call.op is BLOCKWISE else [by_query, by_query, statistics, *operands],
        [by_query, statistics] if call.op is BLOCKWISE else inputs,
        sizes={"kv_head": key[1], "member": members},
        local=_run_on_own_queries,
        is_contraction=True,
    )
