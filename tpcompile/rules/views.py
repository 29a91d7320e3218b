"""Ops that rename or repeat elements: reshapes, permutations and broadcasts."""

import math
from typing import Any

import torch

from tpcompile.compat import aten
from tpcompile.layout import Shape, Size
from tpcompile.layout.sizes import divide, exact, same

from .call import Call, shape_of
from .local import Local
from .rule import Rule, numbered, relabel, rule, trailing


def _reshape_locally(local: Local) -> torch.Tensor:
    return local.x.reshape(local.shape())


@rule(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def reshape(call: Call) -> Rule | None:
    before, after = shape_of(call.operands[0]), shape_of(call.result)
    if 0 in before:
        return Rule.of(call, [[None] * len(before)], [[None] * len(after)])
    sizes, (source, target), private = _common_factors(before, after)
    return Rule.of(
        call,
        [source],
        [target],
        sizes=sizes,
        whole=private,
        linear=[[0]],
        local=_reshape_locally,
        is_view=True,
    )


def _common_factors(before: Shape, after: Shape) -> tuple[dict[int, Size], list[list[Any]], list[int]]:
    """Factors both shapes alike: `[6, 4]` and `[2, 12]` become `[2 * 3, 4]` and `[2, 3 * 4]`.

    Where no factors fit both, as for `[2, 3]` and `[3, 2]`, each gets private ones, which cannot be split.
    """
    sides = [_Side(before), _Side(after)]
    sizes: dict[int, Size] = {}
    private: list[int] = []

    def add(size: Size, owners: list["_Side"]) -> None:
        sizes[label := len(sizes)] = size
        for side in owners:
            side.take(label, size)
        if len(owners) == 1:
            private.append(label)

    while any(side.rest is not None for side in sides):
        a, b = (side.rest for side in sides)
        if a == 1 or b == 1:
            add(1, [side for side in sides if side.shape])
        elif a is not None and b is not None and (divide(a, b) is not None or divide(b, a) is not None):
            add(b if divide(a, b) is not None else a, sides)
        elif isinstance(a, int) and isinstance(b, int) and math.gcd(a, b) > 1:
            add(math.gcd(a, b), sides)
        else:
            _skip_to_common_edge(sides, add)
    return sizes, [side.labels for side in sides], private


def _skip_to_common_edge(sides: list["_Side"], add: Any) -> None:
    """Consumes whole dimensions up to the first place where both shapes have equally much left."""
    edges = [
        (i, j)
        for i in range(len(sides[0].shape), sides[0].at, -1)
        for j in range(len(sides[1].shape), sides[1].at, -1)
    ]
    equal = [e for e in edges if same(math.prod(sides[0].shape[e[0] :]), math.prod(sides[1].shape[e[1] :]))]
    for side, edge in zip(sides, min(equal, default=[len(side.shape) for side in sides]), strict=True):
        while side.at < edge:
            add(side.rest, [side])


class _Side:
    """One shape of a reshape, consumed from its outermost dimension."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.at = shape, 0
        self.labels: list[list[int]] = [[] for _ in shape]
        self.rest: Size | None = shape[0] if shape else None

    def take(self, label: int, size: Size) -> None:
        if size == 1 and self.rest != 1:
            starts_a_dimension = self.rest is None or (self.at > 0 and not self.labels[self.at])
            self.labels[self.at - starts_a_dimension].append(label)
            return
        self.labels[self.at].append(label)
        self.rest = exact(self.rest, size)
        if self.rest == 1:
            self.at += 1
            self.rest = self.shape[self.at] if self.at < len(self.shape) else None


@rule(aten.permute.default, aten.transpose.int, aten.t.default)
def permute(call: Call) -> Rule:
    labels = numbered(call.operands[0])
    order = [dim % len(labels) for dim in call.named["dims"]] if "dims" in call.named else labels[::-1]
    if "dim0" in call.named:
        a, b = call.dim("dim0"), call.dim("dim1")
        order = [{a: b, b: a}.get(label, label) for label in labels]
    return Rule.of(call, [labels], [order], linear=[[0]], is_view=True)


def _expand_locally(local: Local) -> torch.Tensor:
    return local.x.expand(local.shape())


@rule(aten.expand.default)
def expand(call: Call) -> Rule:
    labels = numbered(call.result)
    source = trailing(labels, call.operands[0])
    return Rule.of(call, [source], [labels], linear=[[0]], local=_expand_locally, is_view=True)


@rule(aten.repeat.default)
def repeat(call: Call) -> Rule:
    labels = [dim if isinstance(n, int) and n == 1 else None for dim, n in enumerate(call.named["repeats"])]
    return Rule.of(call, [trailing(labels, call.operands[0])], [labels], linear=[[0]])


@rule(aten.unfold.default)
def unfold(call: Call) -> Rule:
    labels = relabel(numbered(call.operands[0]), call.dim("dimension"), None)
    return Rule.of(call, [labels], [[*labels, None]], linear=[[0]], is_view=True)


@rule(aten.diagonal.default, aten.diagonal_scatter.default)
def diagonal(call: Call) -> Rule:
    labels, dims = numbered(call.operands[0]), (call.dim("dim1"), call.dim("dim2"))
    part = [*(label for label in labels if label not in dims), None]
    if call.op is aten.diagonal_scatter.default:
        return Rule.of(call, [labels, part], [labels], whole=dims, linear=[[0, 1]])
    return Rule.of(call, [labels], [part], whole=dims, linear=[[0]], is_view=True)


@rule(aten.view_as_real.default, aten.view_as_complex.default)
def complex_pairs(call: Call) -> Rule:
    x, result = call.operands[0], call.result
    labels = [*range(min(x.ndim, result.ndim)), None]
    return Rule.of(call, [labels[: x.ndim]], [labels[: result.ndim]], local=_run_on_dense, is_view=True)


@rule(aten.view.dtype)
def reinterpret(call: Call) -> Rule:
    labels = numbered(call.result)
    if call.operands[0].element_size() != call.result.element_size():
        labels[-1] = None
    return Rule.of(call, [labels], [labels], local=_run_on_dense, is_view=True)


def _run_on_dense(local: Local) -> torch.Tensor:
    if local.call.op is aten.view_as_real.default:  # which takes any strides
        return local.call.run(self=local.x.resolve_conj())
    return local.call.run(self=local.x.clone(memory_format=torch.contiguous_format))
