"""Ops that only rearrange, drop or pad rows. A product by a weight can be taken before them, or after."""

import functools
from typing import Any

from torch import fx

from tpcompile.compat import aten

from ...ir.program import arg, is_tensor, named_arguments, tensor_operands
from ..fuser import Fuser
from ..matching import RESHAPES, constant_of, same_sizes, shape

_ALONG_A_DIM = (aten.slice.Tensor, aten.select.int, aten.cat.default)


def moves_rows(node: fx.Node) -> bool:
    operands = tensor_operands(node)
    if not is_tensor(node) or not operands or not same_sizes(shape(node)[-1:], shape(operands[0])[-1:]):
        return False
    ndim = len(shape(operands[0]))
    if node.target in _ALONG_A_DIM:
        return named_arguments(node)["dim"] % ndim != ndim - 1
    if node.target is aten.permute.default:
        return arg(node, 1)[-1] % ndim == ndim - 1
    if node.target is aten.constant_pad_nd.default:
        return list(arg(node, 1)[:2]) == [0, 0] and named_arguments(node)["value"] == 0
    return node.target in (*RESHAPES, aten.clone.default, aten.alias.default)


def sources_of(node: fx.Node) -> set[fx.Node]:
    """Where the rows of `node` come from, apart from rows of zeros."""
    if constant_of(node) == 0:
        return set()
    return set().union(*map(sources_of, tensor_operands(node))) if moves_rows(node) else {node}


def has_padding(node: fx.Node) -> bool:
    if node.target is aten.constant_pad_nd.default or constant_of(node) == 0:
        return True
    return moves_rows(node) and any(map(has_padding, tensor_operands(node)))


def moved_alike(fuser: Fuser, node: fx.Node, source: fx.Node, other: fx.Node, before: fx.Node) -> fx.Node:
    """What `node` would be if `source` were `other`, which has as many rows, of another width."""
    width = shape(other)[-1]

    @functools.cache
    def redo(old: Any) -> fx.Node:
        sizes = (*shape(old)[:-1], width)
        if constant_of(old) == 0:
            return fuser.emit(before, lambda x: x.new_zeros(sizes), other)
        if old is source or old.target in RESHAPES:
            return fuser.emit(
                before, lambda x: x.reshape(sizes), other if old is source else redo(arg(old, 0))
            )
        args = fx.map_arg(old.args, lambda x: redo(x) if is_tensor(x) else x)
        return fuser.emit(before, functools.partial(old.target, **old.kwargs), *args)

    return redo(node)
