"""An all-reduce, with the residual add and the norm that follow it."""

from typing import Any

import torch
from torch import Tensor, fx

from tpcompile_kernels import collective as kernels

from ...program import arg, results_of, value_of
from ..matching import CAST, Unaccounted, as_rows, keeps_rows, origin, outlives, readers
from .chain import Chain, Place

_NORM = torch.ops.tpcompile_kernels.norm_forward.default


def lower(chain: Chain, start: fx.Node, wait: fx.Node, place: Place) -> None:
    for norm in readers(wait, _NORM, through=_is_same_matrix)[:1]:
        with chain.fuser.attempt("all_reduce_norm", norm):
            return _with_norm(chain, start, wait, place, norm)
    chain.insert(
        "all_reduce", start, lambda x, after: kernels.all_reduce(x, *place, after), start.args[:1], [wait]
    )


def _is_same_matrix(node: fx.Node) -> bool:
    return keeps_rows(node) and node.target is not CAST


def _with_norm(chain: Chain, start: fx.Node, wait: fx.Node, place: Place, norm: fx.Node) -> None:
    terms = [x for x in (arg(norm, 0), arg(norm, 1)) if x is not None]
    others = [x for x in terms if origin(x, _is_same_matrix) is not wait]
    if len(others) != len(terms) - 1 or (others and outlives(wait.users, [norm])):
        raise Unaccounted("other ops read the sum before the residual is added")
    residual, weight, bias = next(iter(others), None), arg(norm, 2), arg(norm, 3)
    total = next(x for x in terms if x not in others)
    values = value_of(total), value_of(residual), value_of(weight), value_of(bias)
    if reason := kernels.all_reduce_norm_declines(*values, place[1]):
        raise Unaccounted(reason)

    def kernel(x: Tensor, residual: Any, weight: Any, bias: Any, after: Any) -> Any:
        return kernels.all_reduce_norm(as_rows(x), residual, weight, bias, *norm.args[4:], *place, after)

    normed, summed, mean, rstd = map(results_of(norm).get, range(4))
    operands = [arg(start, 0), residual, weight, bias]
    chain.insert("all_reduce_norm", start, kernel, operands, [normed, summed if others else wait, mean, rstd])
    chain.fuser.withdraw(norm)
