"""Which ops multiply matrices, and how many FLOPs they take."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from tpcompile.compat import ATTENTION_OPS, aten
from tpcompile.layout import Shape
from tpcompile.rules import Rule, has_rule, rule_for, shape_of

from ..ir.node import info
from ..ir.program import call_of, is_tensor, name_of, named_arguments, tensor_operands, value_of

Shapes: TypeAlias = Sequence[Sequence[float]]


class _Attention(NamedTuple):
    products: int  # of the size of queries times keys
    token_dim: int = -2
    keys: int = 2  # the place of the keys or the values among the matrices


# Their rules do not name the keys' positions, which they never split.
_ATTENTION = {
    **{op.name(): _Attention(2) for op in ATTENTION_OPS},
    **{op.name(): _Attention(5) for op in ATTENTION_OPS.values()},
    aten._flash_attention_forward.default.name(): _Attention(2, token_dim=-3),
    aten._flash_attention_backward.default.name(): _Attention(5, token_dim=-3),
    "tpcompile::blockwise_attention": _Attention(2),
    "tpcompile::blockwise_attention_backward": _Attention(5, keys=4),
    "tpcompile::flex_attention": _Attention(2),
    "tpcompile::flex_attention_backward": _Attention(5),
    "tpcompile_kernels::attention_forward": _Attention(2),
    "tpcompile_kernels::attention_decode": _Attention(2),
    "tpcompile_kernels::attention_backward": _Attention(5),
}
_EXPERT_OPS = ("experts_forward", "experts_backward", "experts_outer")  # in torch, or as kernels
_KERNELS_WITHOUT_PRODUCTS = ("tpcompile_kernels::norm_forward", "tpcompile_kernels::norm_backward")
# A rank's own graph has no rules. Making one is slow, so calls with the same op and shapes share it.
_rules: dict[tuple[Any, tuple[Shape, ...]], Rule | None] = {}


def is_heavy_op(node: fx.Node) -> bool:
    """Whether it runs as a kernel of its own: a product, attention or one of our kernels."""
    return _is_always_heavy(node.target) or _contraction_rule(node) is not None


def is_matmul(node: fx.Node) -> bool:
    """Whether it is a plain, batched or grouped matrix product."""
    return (rule := _contraction_rule(node)) is not None and _is_matmul_rule(rule)


def flops_of(node: fx.Node, operands: Shapes, results: Shapes) -> float:
    """Of a heavy op, if its tensors have these shapes."""
    name, matrices = node.target.name(), [x for x in operands if len(x) > 1]  # type: ignore[union-attr]
    if attention := _ATTENTION.get(name):
        # The first matrix has the shape of the queries.
        scores = math.prod(matrices[0]) * matrices[attention.keys][attention.token_dim]
        arguments = named_arguments(node)
        is_causal = arguments.get("is_causal") or arguments.get("highest") is not None
        return 2 * attention.products * scores * (0.5 if is_causal else 1)
    if name.partition("::")[2] in _EXPERT_OPS:
        return _expert_flops(node, operands)
    if (rule := _contraction_rule(node)) and _is_matmul_rule(rule):
        return matmul_flops(rule, operands)
    if len(matrices) < 2 or name in _KERNELS_WITHOUT_PRODUCTS:
        return 0.0
    # The sizes of a product's three matrices multiply to (m k n)^2. Convolutions, and kernels with several
    # products, come near that.
    first, others, made = (sum(map(math.prod, shapes)) for shapes in (matrices[:1], matrices[1:], results))
    return 2 * math.sqrt(first * others * made)


def _expert_flops(node: fx.Node, operands: Shapes) -> float:
    """Each slot meets one expert. Where the rows have room for other ranks' slots too, they count as well."""
    names = (name for name, x in named_arguments(node).items() if is_tensor(x))
    shapes = dict(zip(names, operands, strict=True))
    if "rows" in shapes:
        return 2 * math.prod(shapes["rows"]) * shapes["tokens"][1]
    sizes = (math.prod(shapes[name][1:]) for name in ("w_in", "w_up", "w_out") if name in shapes)
    return 2 * shapes["order"][0] * sum(sizes)


def matmul_flops(rule: Rule, operands: Shapes) -> float:
    """A multiply and an add for each combination of the factors, in each result. 0 for any other op.

    The groups of an expert product do not count: each row of `[m, k] @ [g, k, n]` meets just one of the `g`
    matrices, which makes `2 m k n`. They are the factor of the offsets, a vector that cannot be split.
    """
    if not _is_matmul_rule(rule):
        return 0.0
    sizes: dict[int, float] = {}
    for port, shape in zip(rule.operands, operands, strict=True):
        for dim, size in zip(port.dims or (), shape, strict=True):
            sizes = dict.fromkeys(dim.factors[:1], size) | sizes  # the matrices come before their scales
    groups = {f for port in rule.operands if len(port.shape) == 1 for f in port.factors & rule.whole}
    return 2 * len(rule.results) * math.prod(size for f, size in sizes.items() if f not in groups)


@functools.lru_cache(maxsize=4096)
def _is_matmul_rule(rule: Rule) -> bool:
    """Attention and convolutions are contractions too, but have dimensions that are no factor."""
    results = [port.dims or () for port in rule.results]
    return rule.is_contraction and all(len(x) > 1 and all(d.factors for d in x) for x in results)


def _contraction_rule(node: fx.Node) -> Rule | None:
    if (rule := info(node).rule) is None and _may_contract(node.target):
        operands = [*map(value_of, tensor_operands(node))]
        if sum(x.ndim > 1 for x in operands) > 1:
            if (key := (node.target, tuple(map(shape_of, operands)))) not in _rules:
                _rules[key] = rule_for(call_of(node))
            rule = _rules[key]
    return rule if rule and rule.is_contraction else None


@functools.lru_cache(maxsize=4096)
def _is_always_heavy(target: Any) -> bool:
    namespace = getattr(target, "namespace", None)
    is_listed = namespace in ("aten", "tpcompile") and (
        target.name() in _ATTENTION or name_of(target) in _EXPERT_OPS
    )
    return is_listed or namespace == "tpcompile_kernels"


@functools.lru_cache(maxsize=4096)
def _may_contract(target: Any) -> bool:
    is_light = getattr(target, "is_view", False) or torch.Tag.pointwise in getattr(target, "tags", ())
    return not is_light and has_rule(target)
