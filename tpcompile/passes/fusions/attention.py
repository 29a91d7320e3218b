"""PyTorch's fused attention, on any of its backends, becomes the flash attention kernels."""

import functools
import math
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...torch_internals import ATTENTION_OPS, BOTTOM_RIGHT_CAUSAL_OPS, aten
from ..program import arg, named_arguments, results_of, value_of
from .fuser import Fuser

_INPUTS = ("query", "key", "value")


def fuse(fuser: Fuser) -> None:
    for node in fuser.find(*ATTENTION_OPS):
        query = named_arguments(node)["query"]
        if fuser.accepts("attention", node, query, functools.partial(_declines, node)):
            _replace(fuser, node)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The users of `node`, seen through the aliases that autograd saves."""
    direct = [user for user in node.users if user.target is not aten.alias.default]
    return direct + [reader for user in node.users if user not in direct for reader in _readers(user)]


def _backward_calls(node: fx.Node) -> list[fx.Node]:
    statistics = results_of(node).get(1)
    return (
        [user for user in _readers(statistics) if user.target is ATTENTION_OPS[node.target]]
        if statistics
        else []
    )


def _declines(node: fx.Node) -> str | None:
    from tpcompile_kernels.attention import attention_declines

    arguments, backward = named_arguments(node), _backward_calls(node)
    q, k, v = (value_of(arguments[name]) for name in _INPUTS)
    if arguments.get("attn_mask") is not None or arguments.get("attn_bias") is not None:
        return "it has a mask or a bias"
    if arguments["dropout_p"]:
        return "it has dropout"
    if isinstance(arguments["scale"], fx.Node) or not isinstance(q.shape[-1], int):
        return "its scale is not a constant"
    square = statically_known_true(q.shape[-2] == k.shape[-2])
    if arguments["is_causal"] and node.target in BOTTOM_RIGHT_CAUSAL_OPS and not square:
        return "its causal mask is aligned to the last key"
    if any(set(_readers(result)) - set(backward) for i, result in results_of(node).items() if i > 0):
        return "other ops read its softmax statistics"
    return attention_declines(q, k, v)


def _replace(fuser: Fuser, node: fx.Node) -> None:
    from tpcompile_kernels.attention import attention_backward, attention_forward

    arguments, backward = named_arguments(node), _backward_calls(node)
    scale = arguments["scale"]
    scale = 1 / math.sqrt(value_of(arguments["query"]).shape[-1]) if scale is None else scale
    settings: list[Any] = [float(scale), arguments["is_causal"]]
    inputs = [arguments[name] for name in _INPUTS]
    out, lse = fuser.insert(
        "attention_forward", node, attention_forward, inputs + settings, [results_of(node).get(0), None]
    )
    for call in backward:
        gradients = [results_of(call).get(i) for i in range(3)]
        fuser.insert(
            "attention_backward",
            call,
            attention_backward,
            [arg(call, 0), *inputs, out, lse, *settings],
            gradients,
        )
    # Seeded ops count as impure, so nothing else would remove these.
    for dead in (*backward, node):
        _erase_with_users(dead)


def _erase_with_users(node: fx.Node) -> None:
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)
