"""Reads causal and sliding-window masks from the index arithmetic that builds them.

Integer tensors that come from `arange` are read as affine functions of their indices. Take the mask
`(key <= query) & (key > query - 4) & padding`. The first comparison is `key - query <= 0`, so
`window_right` is 0. The second is `query - key <= 3`, so `window_left` is 3. Together they are a *band* of
the scores' diagonals, which needs no tensor. `padding` is not affine, and remains as a `Condition`.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from tpcompile.compat import aten, prims

from ..ir.program import arg, is_tensor, named_arguments, value_of
from .matching import ADDS, CAST, RESHAPES, constant_of, packet_of, same, same_sizes, shape

_QUERY, _KEY = -2, -1
# Each comparison as `sign * (left - right) <= bound`.
_COMPARISONS: dict[Any, tuple[int, int]] = {
    aten.le: (1, 0),
    aten.lt: (1, -1),
    aten.ge: (-1, 0),
    aten.gt: (-1, -1),
}
_NOTS = (aten.bitwise_not.default, aten.logical_not.default)
_ANDS = (aten.bitwise_and.Tensor, aten.logical_and.default)
_ORS = (aten.bitwise_or.Tensor, aten.logical_or.default)


class WindowBounds(NamedTuple):
    """Query i sees the keys from `i - window_left` to `i + window_right`, where None sets no bound.

    These are FlashAttention's, except that it aligns the last query with the last key, and this the first.
    """

    window_left: Any = None
    window_right: Any = None

    def __and__(self, other: "WindowBounds") -> "WindowBounds":
        pairs = zip(self, other, strict=True)
        return WindowBounds(*(b if a is None else a if b is None else torch.sym_min(a, b) for a, b in pairs))

    @property
    def diagonals(self) -> tuple[Any, Any]:
        """The `lowest` and `highest` that the attention ops take."""
        return None if self.window_left is None else -self.window_left, self.window_right


class Condition(NamedTuple):
    node: fx.Node
    holds: bool  # the value that lets a query see a key


class _Affine(NamedTuple):
    """An integer tensor whose element is `offset` plus each index times its dimension's coefficient."""

    coefficients: dict[int, int]  # by dimension, counted from the last
    offset: Any

    def plus(self, other: "_Affine", factor: int = 1) -> "_Affine":
        dims = self.coefficients.keys() | other.coefficients.keys()
        sums = {dim: self.coefficients.get(dim, 0) + factor * other.coefficients.get(dim, 0) for dim in dims}
        return _Affine({dim: n for dim, n in sums.items() if n}, self.offset + factor * other.offset)


def split_off_band(condition: Condition, queries: Any) -> tuple[WindowBounds, list[Condition]]:
    """A band and other conditions that together say what `condition` says."""
    node, holds = condition
    if (constant := _truth_of(node)) is not None and constant == holds:
        return WindowBounds(), []
    if parts := _conjuncts(condition):
        found = [split_off_band(part, queries) for part in parts]
        return found[0][0] & found[-1][0], [rest for _, others in found for rest in others]
    band = _band_of(condition, queries)
    return (WindowBounds(), [condition]) if band is None else (band, [])


def _truth_of(node: fx.Node) -> bool | None:
    """The value of all its elements, if known. Searching an `arange` for packed documents gives one."""
    if (constant := constant_of(node)) is not None:
        return bool(constant)
    packet = packet_of(node)
    if packet not in (aten.eq, aten.ne):
        return None
    left, right = _affine(arg(node, 0)), _affine(arg(node, 1))
    is_zero = left and right and not (gap := left.plus(right, -1)).coefficients and same(gap.offset, 0)
    return packet is aten.eq if is_zero else None


def _conjuncts(condition: Condition) -> list[Condition]:
    """One or two conditions that must both hold."""
    node, holds = condition
    if _has_the_same_truth(node):
        return [Condition(arg(node, 0), holds)]
    if node.target in _NOTS or (node.target is aten.eq.Scalar and arg(node, 1) == 0):
        is_bitwise = node.target is aten.bitwise_not.default and value_of(node).dtype != torch.bool
        return [] if is_bitwise else [Condition(arg(node, 0), not holds)]
    if node.target is aten.where.self and constant_of(arg(node, 1)) and constant_of(arg(node, 2)) == 0:
        return [Condition(arg(node, 0), holds)]
    if value_of(node).dtype != torch.bool:  # bitwise ops on integers do not combine their truths
        return []
    if node.target in (_ANDS if holds else _ORS):
        return [Condition(arg(node, side), holds) for side in (0, 1)]
    if node.target in _ANDS and any(constant_of(x) is True for x in node.args):
        return [Condition(arg(node, constant_of(arg(node, 0)) is True), holds)]
    return []


def _has_the_same_truth(node: fx.Node) -> bool:
    """Whether `node` is true exactly where its operand is, after broadcasting."""
    if node.target in RESHAPES:
        short, long = sorted((shape(node), shape(arg(node, 0))), key=len)
        return same_sizes(long[len(long) - len(short) :], short)
    if node.target is CAST:
        return torch.bool in (value_of(node).dtype, value_of(arg(node, 0)).dtype)
    is_truth = node.target is aten.ne.Scalar and arg(node, 1) == 0
    return is_truth or node.target in (aten.expand.default, aten.clone.default)


def _band_of(condition: Condition, queries: Any) -> WindowBounds | None:
    node, holds = condition
    if (comparison := _COMPARISONS.get(packet_of(node))) is None:
        return None
    left, right = _affine(arg(node, 0)), _affine(arg(node, 1))
    if left is None or right is None:
        return None
    sign, bound = comparison if holds else (-comparison[0], -1 - comparison[1])
    coefficients, offset = _Affine({}, -bound).plus(left.plus(right, -1), sign)
    slope = coefficients.get(_KEY, 0)
    if abs(slope) != 1 or coefficients != {_KEY: slope} | ({} if same(queries, 1) else {_QUERY: -slope}):
        return None
    return WindowBounds(window_right=-offset) if slope > 0 else WindowBounds(window_left=-offset)


def _affine(node: Any) -> _Affine | None:
    number = constant_of(node) if is_tensor(node) else value_of(node)
    if number is not None:
        return _Affine({}, number) if isinstance(number, int | torch.SymInt) else None
    if value_of(node).dtype not in (torch.int32, torch.int64):
        return None
    if node.target is prims.iota.default:
        start, step = (value_of(named_arguments(node)[name]) for name in ("start", "step"))
        return (
            _Affine({} if same(shape(node)[0], 1) else {-1: step}, start) if isinstance(step, int) else None
        )
    if node.target in (*ADDS, aten.sub.Tensor) and not node.kwargs:
        left, right = _affine(arg(node, 0)), _affine(arg(node, 1))
        return left and right and left.plus(right, 1 if node.target in ADDS else -1)
    if node.target in (aten.expand.default, aten.clone.default, CAST):
        return _affine(arg(node, 0))
    if node.target in RESHAPES:
        return _reshaped(node)
    if node.target is aten.cumsum.default:
        return _Affine({}, 0) if _truth_of(arg(node, 0)) is False else None
    readers = {aten.index.Tensor: _indexed, aten.slice.Tensor: _sliced, aten.cat.default: _joined}
    return readers[node.target](node) if node.target in readers else None


def _sliced(node: fx.Node) -> _Affine | None:
    base, named = _affine(arg(node, 0)), named_arguments(node)
    dim, start = named["dim"] % len(shape(node)) - len(shape(node)), named["start"] or 0
    if base is None or not isinstance(start, int) or start < 0 or named["step"] != 1:
        return None
    coefficients = {d: n for d, n in base.coefficients.items() if not same(shape(node)[d], 1)}
    return _Affine(coefficients, base.offset + start * base.coefficients.get(dim, 0))


def _joined(node: fx.Node) -> _Affine | None:
    """A concatenation is affine if each part continues the one before."""
    dim = named_arguments(node)["dim"] % len(shape(node)) - len(shape(node))
    parts = [
        affine for part in arg(node, 0) if len(shape(part)) == len(shape(node)) and (affine := _affine(part))
    ]
    if len(parts) < len(arg(node, 0)):
        return None
    whole = _Affine({d: n for part in parts for d, n in part.coefficients.items()}, parts[0].offset)
    start: Any = 0
    for part, affine in zip(arg(node, 0), parts, strict=True):
        coefficients = {d: n for d, n in whole.coefficients.items() if not same(shape(part)[d], 1)}
        offset = whole.offset + start * whole.coefficients.get(dim, 0)
        if affine.coefficients != coefficients or not same(affine.offset, offset):
            return None
        start += shape(part)[dim]
    return whole


def _reshaped(node: fx.Node) -> _Affine | None:
    """A reshape stays affine if it only adds or removes dimensions of size 1."""
    old, new = (
        {dim - len(sizes): size for dim, size in enumerate(sizes) if not same(size, 1)}
        for sizes in (shape(arg(node, 0)), shape(node))
    )
    if not same_sizes(list(old.values()), list(new.values())) or (base := _affine(arg(node, 0))) is None:
        return None
    moved = dict(zip(old, new, strict=True))
    return _Affine({moved[dim]: n for dim, n in base.coefficients.items()}, base.offset)


def _indexed(node: fx.Node) -> _Affine | None:
    base, indices = _affine(arg(node, 0)), arg(node, 1)
    if base is None or len(indices) != len(shape(arg(node, 0))) or None in indices:
        return None
    total = _Affine({}, base.offset)
    for dim, factor in base.coefficients.items():
        index = _affine(indices[dim])
        if index is None or not isinstance(index.offset, int):
            return None
        if min(index.offset, *index.coefficients.values(), 0) < 0:  # a negative index counts from the end
            return None
        total = total.plus(index, factor)
    return total
