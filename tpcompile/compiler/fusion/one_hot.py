"""Describes the gradient that `nll_loss` sends to the log-probabilities by three numbers for each row."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile.compat import aten

from ..ir.program import arg, is_tensor, named_arguments, value_of
from .fuser import Fuser
from .matching import (
    DIVIDES,
    MULTIPLIES,
    FusionDeclined,
    constant_of,
    is_plain_sum,
    origin,
    same,
    same_sizes,
    shape,
)


class OneHot(NamedTuple):
    """A matrix whose rows are `uniform`, plus `scale` in the column `target` if it has that column."""

    target: Any
    scale: Any
    uniform: Any


def row_sum(matrix: OneHot, columns: int) -> Tensor:
    is_inside = (matrix.target >= 0) & (matrix.target < columns)
    return torch.where(is_inside, matrix.scale, 0) + matrix.uniform * columns


def read_one_hot(fuser: Fuser, node: fx.Node) -> dict[fx.Node, OneHot]:
    """`node`'s origin and each matrix on the way to it, as nodes of one column."""
    found: dict[fx.Node, OneHot] = {}
    scatters: list[fx.Node] = []

    def read(node: fx.Node) -> OneHot:
        node = origin(node)
        if node not in found:
            scatters.extend([node] if node.target is aten.scatter.value else [])
            step, matrices, others = _step(node)
            parts = [tuple(read(matrix)) for matrix in matrices]

            def run(parts: list[Any], others: list[Any]) -> tuple[Tensor, ...]:
                return tuple(step(*(OneHot(*part) for part in parts), *others))

            found[node] = OneHot(*fuser.emit(node, run, parts, others))
        return found[node]

    read(node)
    if len(scatters) != 1:
        raise FusionDeclined("its backward does not have one target in each row")
    return found


def _is_narrow(x: Any) -> bool:
    return same((shape(x) or [1])[-1], 1) if is_tensor(x) else constant_of(x) is not None


def _step(node: fx.Node) -> tuple[Any, list[fx.Node], list[Any]]:
    """How to compute `node` as a `OneHot`: a function, its `OneHot` operands, and its other ones."""
    if columns_taken := _taken_columns(node):
        matrix, first = columns_taken
        return (lambda x: x._replace(target=x.target - first)), [matrix], []
    op = node.target
    if not is_tensor(node) or len(shape(node)) != 2:
        raise FusionDeclined("its backward is not just cross-entropy's")
    if op is aten.scatter.value and constant_of(arg(node, 0)) == 0 and arg(node, 1) in (1, -1):
        if _is_narrow(index := arg(node, 2)) and same(shape(index)[0], shape(node)[0]):
            return _scattered, [], [index, arg(node, 3)]
    elif op is aten.expand.default and _is_narrow(arg(node, 0)):
        return _spread, [], [arg(node, 0), value_of(node).shape[0]]
    elif op in (*MULTIPLIES, *DIVIDES) and _is_narrow(arg(node, 1)):
        apply = operator.mul if op in MULTIPLIES else operator.truediv
        matrix, factor = arg(node, 0), arg(node, 1)
        return (lambda x, y: OneHot(x.target, apply(x.scale, y), apply(x.uniform, y))), [matrix], [factor]
    elif is_plain_sum(node):
        return _added, [arg(node, 0), arg(node, 1)], []
    raise FusionDeclined("its backward is not just cross-entropy's")


def _taken_columns(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The matrix of which `node` has some adjacent columns, and the first of them."""
    sliced = arg(node, 0) if node.target is aten.view.default else node
    if sliced.target is not aten.slice.Tensor:
        return None
    matrix, arguments = arg(sliced, 0), named_arguments(sliced)
    sizes, start = shape(matrix), arguments["start"] or 0
    if len(sizes) not in (2, 3) or arguments["dim"] % len(sizes) != 1 or arguments["step"] != 1:
        return None
    block = math.prod(sizes[2:])
    if len(sizes) == 3 and matrix.target is aten.view.default:  # a rank's shard of an even split is a block
        matrix = arg(matrix, 0)
    is_plain = same_sizes(shape(matrix), (sizes[0], sizes[1] * block))
    if not is_plain or not same(shape(node)[-1], shape(sliced)[1] * block) or not isinstance(start, int):
        return None
    return matrix, slice(start, None).indices(sizes[1])[0] * block


def _scattered(index: Tensor, number: float) -> OneHot:
    zeros = torch.zeros_like(index, dtype=torch.float32)
    return OneHot(index, zeros + number, zeros)


def _spread(column: Tensor, rows: Any) -> OneHot:
    uniform = column.float().expand(rows, 1)
    no_target = torch.full_like(uniform, torch.iinfo(torch.int32).min, dtype=torch.int64)
    return OneHot(no_target, torch.zeros_like(uniform), uniform)


def _added(a: OneHot, b: OneHot) -> OneHot:
    """Only one of them has a target."""
    return OneHot(torch.maximum(a.target, b.target), a.scale + b.scale, a.uniform + b.uniform)
