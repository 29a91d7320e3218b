"""FlexAttention splits by batch and by head.

PyTorch's higher-order op has no schema, so the passes see the ops below in its place, which never run.
`batches` and `heads` hold the indices that the score and mask functions are to see. They are split with the
queries, so a rank's share of them is the global index of each of its own sequences and heads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.flex import empty_in_order_of
from tpcompile.layout.sizes import divide

from .call import Call, shape_of
from .rule import Labels, Rule, rule

# `indexed` has a word for each captured tensor, with a letter for each dimension: `b` or `h` if the functions
# index it only by the batch or the head, and `.` otherwise. `arguments` describes the call of PyTorch's op.
_SHARED = (
    "Tensor[] blocks, Tensor[] captured, Tensor batches, Tensor heads, SymInt[] sizes, str[] indexed, "
    "str arguments"
)
_library = torch.library.Library("tpcompile", "FRAGMENT")
_library.define(f"flex_attention(Tensor query, Tensor key, Tensor value, {_SHARED}) -> Tensor[]")
_library.define(
    "flex_attention_backward(Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"Tensor? grad_out, Tensor? grad_logsumexp, {_SHARED}, int[] trained) -> Tensor[]"
)
FLEX = torch.ops.tpcompile.flex_attention.default
FLEX_BACKWARD = torch.ops.tpcompile.flex_attention_backward.default


@torch.library.register_fake(FLEX.name(), lib=_library)
def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    """The output, and each row's logsumexp and highest score."""
    rows = query.shape[:3]
    statistics = (query.new_empty(rows, dtype=torch.float32) for _ in range(2))
    return [empty_in_order_of(query, (*rows, value.shape[3])), *statistics]


@torch.library.register_fake(FLEX_BACKWARD.name(), lib=_library)
def _gradients(*args: Any) -> list[Tensor]:
    """Of the queries, the keys, the values and the `trained` ones among the captured tensors."""
    named = Call(FLEX_BACKWARD, args, {}).named
    trained = (named["captured"][number] for number in named["trained"])
    return [*(empty_in_order_of(x, x.shape) for x in args[:3]), *(x.new_empty(x.shape) for x in trained)]


_HEAD = ["kv_head", "member"]
_QUERY: list[Any] = ["batch", _HEAD, None, None]
_KEY: list[Any] = ["batch", "kv_head", None, None]
_LETTERS = {"b": "batch", "h": _HEAD, ".": None}
# As the logsumexp of a padded sequence, it makes every probability 0, whatever the score function adds.
_HUGE = 1e30


@rule(FLEX.name(), FLEX_BACKWARD.name())  # by name, since the validator can have no sample that runs
def flex_attention(call: Call) -> Rule | None:
    named = call.named
    query, key, value = (shape_of(named[name]) for name in ("query", "key", "value"))
    members = divide(query[1], key[1]) if key[:2] == value[:2] else None
    if members is None or 0 in (*query, *key) or not all(_broadcasts(x, query) for x in named["blocks"]):
        return None
    inputs = [_QUERY, _KEY, _KEY]
    captured = [[_LETTERS[letter] for letter in word] for word in named["indexed"]]
    saved = [named.get(name) for name in ("out", "logsumexp", "grad_out", "grad_logsumexp")]
    by_query = [x for x in saved if x is not None] + list(named["blocks"])
    operands: list[Labels] = [*inputs, *(_QUERY[: x.ndim] for x in by_query), *captured, ["batch"], [_HEAD]]
    # Padding must not index anything, nor add to the gradient of a captured tensor.
    guarded: dict[int, Any] = {i: 0 for i, x in enumerate(call.operands) if not x.is_floating_point()}
    results: list[Labels] = [_QUERY, _QUERY[:3], _QUERY[:3]]
    if call.op is FLEX_BACKWARD:
        results = [*inputs, *(captured[number] for number in named["trained"])]
        guarded[4] = _HUGE
    sizes = {"kv_head": key[1], "member": members}
    return Rule.of(call, operands, results, sizes=sizes, guarded=guarded, is_contraction=True)


def _broadcasts(blocks: Tensor, query: Sequence[Any]) -> bool:
    """Whether a tensor of the block mask has an entry for each sequence and head, or one for all."""
    sizes = shape_of(blocks)
    return len(sizes) in (3, 4) and sizes[0] in (1, query[0]) and sizes[1] in (1, query[1])
