"""Computes in forward what backward would, but for one factor that only backward knows.

The gradient that a mean loss sends to a token is `where(is_counted, g / count, 0)`. It is linear in the
scalar `g`, and all else in it is known in forward. So forward can take `g` for 1, and backward scale by it.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tpcompile.compat import OpOverload, aten

from ..ir.program import arg, is_tensor, is_wait, value_of
from .fuser import Fuser
from .matching import ADDS, CAST, DIVIDES, MULTIPLIES, RESHAPES, FusionDeclined, constant_of, is_forward, same

_LINEAR = (*RESHAPES, CAST, aten.expand.default, aten.clone.default, aten.alias.default, aten.neg.default)
_MOST_OPS = 100


def at_unit_gradient(
    fuser: Fuser, before: fx.Node, wanted: Sequence[fx.Node], equal: Mapping[fx.Node, fx.Node]
) -> tuple[fx.Node, list[fx.Node]]:
    """The scalar factor, and copies in forward of the backward nodes `wanted`, with that factor set to 1.

    `equal` maps some nodes to cheaper ones of the same value. If several scalars could be the factor, the
    earliest is taken, since that is most often 1 at run time.
    """
    for factor in _ancestors(wanted, equal, None):
        if _is_scalar(factor):
            with contextlib.suppress(FusionDeclined):
                return factor, _redone(fuser, before, wanted, equal, factor)
    raise FusionDeclined("its tokens' gradients are not known in forward, as those of a mean or a sum are")


def _ancestors(
    nodes: Sequence[fx.Node], equal: Mapping[fx.Node, fx.Node], last: fx.Node | None
) -> list[fx.Node]:
    """Backward's tensors among them, in order. The walk does not go past `last`."""
    found, stack = set[fx.Node](), list(nodes)
    while stack and len(found) < _MOST_OPS:
        node = stack.pop()
        if (node := equal.get(node, node)) not in found and is_tensor(node) and not is_forward(node):
            found.add(node)
            stack += () if node is last else node.all_input_nodes
    return [] if stack and last else sorted(found)


def _is_scalar(node: fx.Node) -> bool:
    return value_of(node).is_floating_point() and same(value_of(node).numel(), 1)


def _redone(
    fuser: Fuser,
    before: fx.Node,
    wanted: Sequence[fx.Node],
    equal: Mapping[fx.Node, fx.Node],
    factor: fx.Node,
) -> list[fx.Node]:
    steps, scaled = [node for node in _ancestors(wanted, equal, factor) if node is not factor], {factor}
    for node in steps:
        if not isinstance(node.target, OpOverload) or is_wait(node):
            raise FusionDeclined
        if not scaled.isdisjoint(_inputs(node, equal)):
            _require_linear(node, scaled, equal)
            scaled.add(node)
    floats = [equal.get(node, node) for node in wanted if value_of(node).is_floating_point()]
    if not steps or not all(node in scaled or constant_of(node) == 0 for node in floats):
        raise FusionDeclined
    read = (x for node in steps for x in _inputs(node, equal))
    leaves = list(dict.fromkeys(x for x in (*read, *wanted) if is_tensor(x) and is_forward(x)))
    fuser.bring_before(before, leaves)

    def run(*given: Tensor) -> list[Tensor]:
        like = value_of(factor)
        values = dict(zip(leaves, given, strict=True))
        values[factor] = torch.ones(like.shape, dtype=like.dtype, device=like.device)

        def value(node: fx.Node) -> Any:
            return values[equal.get(node, node)] if is_tensor(node) else value_of(node)

        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), value)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return list(map(value, wanted))

    return fuser.emit(before, run, *leaves)


def _inputs(node: fx.Node, equal: Mapping[fx.Node, fx.Node]) -> list[fx.Node]:
    return [equal.get(x, x) for x in node.all_input_nodes]


def _require_linear(node: fx.Node, scaled: set[fx.Node], equal: Mapping[fx.Node, fx.Node]) -> None:
    """A hook or a custom function may do anything to a gradient."""
    varies = [isinstance(x, fx.Node) and equal.get(x, x) in scaled for x in node.args]
    are_linear = [varies[i] or constant_of(arg(node, i)) == 0 for i in range(len(varies))]
    is_linear = (
        node.target in _LINEAR
        or (node.target in MULTIPLIES and varies.count(True) == 1)
        or (node.target in DIVIDES and not varies[1])
        or (node.target in ADDS and all(are_linear[:2]))
        or (node.target is aten.where.self and all(are_linear[1:]))
    )
    if not is_linear or not value_of(node).is_floating_point():
        raise FusionDeclined
