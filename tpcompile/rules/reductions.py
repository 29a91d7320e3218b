"""Ops that combine or reorder the elements along some dimensions."""

import math
from typing import Any

import torch

from tpcompile.compat import aten, prims
from tpcompile.layout import Reduction
from tpcompile.layout.sizes import product

from .call import Call, shape_of
from .local import Local
from .rule import Rule, numbered, rule

_MERGEABLE: dict[Any, Reduction] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim], "sum"),
    **dict.fromkeys(
        [aten.amax.default, aten.max.default, aten.any.default, aten.any.dim, aten.any.dims], "max"
    ),
    **dict.fromkeys([aten.amin.default, aten.min.default], "min"),
}


def _remaining(call: Call, dims: set[int]) -> list[Any]:
    labels = numbered(call.operands[0])
    if call.results[0].ndim == len(labels):
        return [None if label in dims else label for label in labels]
    return [label for label in labels if label not in dims]


def _mean_locally(local: Local) -> torch.Tensor:
    call, reduced = local.call, local.rule.reduced
    if not any(split.dim in reduced for split in local.strategy.factors.splits):
        return call.run()
    total = local.x.sum(sorted(call.dims()), call.named.get("keepdim", False), dtype=call.result.dtype)
    return total / local.rank.size(product(local.rule.sizes[factor] for factor in sorted(reduced)))


@rule(*_MERGEABLE)
def mergeable(call: Call) -> Rule | None:
    """Each rank reduces what it has, and the result stays partial."""
    x, packet = call.operands[0], call.op.overloadpacket
    if packet is aten.any and (x.dtype != torch.bool or call.named.get("dim") == []):
        return None
    return Rule.of(
        call,
        [numbered(x)],
        [_remaining(call, call.dims())],
        reduction=_MERGEABLE[call.op],
        linear=[[0]] if _MERGEABLE[call.op] == "sum" else [],
        local=_mean_locally if packet is aten.mean else None,
    )


@rule(aten.histc.default)
def histogram(call: Call) -> Rule | None:
    """Each rank counts what it has. With `min == max`, the range would come from all the values."""
    x, low, high = call.operands[0], call.named["min"], call.named["max"]
    if not all(isinstance(edge, int | float) for edge in (low, high)) or low == high or not x.is_signed():
        return None
    uncounted = -math.inf if x.is_floating_point() else math.floor(low) - 1
    return Rule.of(call, [numbered(x)], [[None]], guarded={0: uncounted})


@rule(aten.var.correction, aten.var_mean.correction, aten.prod.default, aten.prod.dim_int)
@rule(aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)
@rule(aten.kthvalue.default, aten.median.dim)
def unmergeable(call: Call) -> Rule:
    """One number per rank is not enough to finish these, so their dimensions must be whole."""
    dims = call.dims()
    return Rule.of(
        call, [numbered(call.operands[0])], [_remaining(call, dims)] * len(call.results), whole=dims
    )


@rule(aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)
@rule(aten.cummax.default, aten.cummin.default, aten.sort.default, aten.sort.stable, aten.topk.default)
@rule(aten.flip.default, prims.rev.default, aten.glu.default)
def along(call: Call) -> Rule:
    dims = call.dims("dims" if "dims" in call.named else "dim")
    labels = [None if label in dims else label for label in numbered(call.operands[0])]
    return Rule.of(call, [labels], [labels] * len(call.results))


@rule(aten.searchsorted.Tensor)
def search_sorted(call: Call) -> Rule | None:
    """Each value is looked up alone, in a whole sorted row. A single row serves all values."""
    rows, values, *sorter = call.operands
    labels = numbered(values)
    return None if sorter else Rule.of(call, [[*labels[: rows.ndim - 1], None], labels], [labels])


@rule(aten.bucketize.Tensor)
def bucketize(call: Call) -> Rule:
    labels = numbered(call.operands[0])
    return Rule.of(call, [labels, [None]], [labels])


@rule(aten.linalg_inv_ex.default, aten.linalg_cholesky_ex.default, aten.linalg_matrix_exp.default)
@rule(aten._linalg_solve_ex.default, aten.linalg_lu_solve.default, aten.linalg_lu_factor_ex.default)
@rule(aten.cholesky_solve.default)
def each_matrix(call: Call) -> Rule | None:
    """Only the batch splits. Operands that broadcast are not covered, nor checks, which would see padding."""
    batch = shape_of(call.operands[0])[:-2]
    pivots = [i for i, x in enumerate(call.operands) if x.dtype == torch.int32]
    others = [x for i, x in enumerate(call.operands) if i not in pivots]
    if call.named.get("check_errors") or any(x.ndim < 2 or shape_of(x)[:-2] != batch for x in others):
        return None

    def labels(x: torch.Tensor) -> list[int | None]:
        return [dim if dim < len(batch) else None for dim in range(x.ndim)]

    operands, results = list(map(labels, call.operands)), list(map(labels, call.results))
    return Rule.of(call, operands, results, guarded=dict.fromkeys(pivots, 1))
