"""An all-reduce, with the residual add and the norm that follow it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile_kernels import collective as kernels

from ...ir.program import arg, results_of, value_of
from ..fuser import Fuser
from ..matching import CAST, FusionDeclined, keeps_rows, origin, outlives, readers
from ..norm import as_taken, unfused_norms
from .chain import Chain, KernelGroup

_NORM = torch.ops.tpcompile_kernels.norm_forward.default


class _Norm(NamedTuple):
    """A call of the norm kernel, or the ops that would have become one."""

    operands: Sequence[fx.Node | None]  # x, the residual, the weight and the bias
    settings: Sequence[Any]
    results: Sequence[fx.Node | None]  # the norm, the sum, the mean and the deviation
    reader: fx.Node  # of x


def lower(chain: Chain, start: fx.Node, wait: fx.Node, group: KernelGroup) -> None:
    for norm in _norms_after(chain.fuser, wait)[:1] if group.is_ours else ():
        with chain.fuser.attempt("all_reduce_norm", norm.reader):
            return _with_norm(chain, start, wait, group, norm)

    def kernel(x: Tensor, after: Any) -> Any:
        return group.ops.all_reduce(x, group.name, group.ranks, after)

    chain.insert(group.kernel_name("all_reduce"), start, kernel, start.args[:1], [wait])


def _is_same_matrix(node: fx.Node) -> bool:
    return keeps_rows(node) and node.target is not CAST


def _norms_after(fuser: Fuser, wait: fx.Node) -> list[_Norm]:
    """A norm that was too slow by itself counts too: the race has timed it inside the all-reduce."""
    calls = readers(wait, _NORM, through=_is_same_matrix)
    if calls:
        return [_Norm(x.args[:4], x.args[4:], [*map(results_of(x).get, range(4))], x) for x in calls]  # type: ignore[arg-type]
    return [
        _Norm(
            norm.operands,
            norm.settings,
            [norm.result, norm.x if norm.has_residual else None, None, None],
            norm.x,
        )
        for norm in fuser.share("norms", lambda: list(unfused_norms(fuser)))
        if any(x is not None and origin(x, _is_same_matrix) is wait for x in norm.operands[:2])
    ]


def _with_norm(chain: Chain, start: fx.Node, wait: fx.Node, group: KernelGroup, norm: _Norm) -> None:
    terms = [x for x in norm.operands[:2] if x is not None]
    others = [x for x in terms if origin(x, _is_same_matrix) is not wait]
    if len(others) != len(terms) - 1 or (others and outlives(wait.users, [norm.reader])):
        raise FusionDeclined("other ops read the sum before the residual is added")
    operands = [arg(start, 0), next(iter(others), None), *norm.operands[2:]]
    total = next(x for x in terms if x not in others)
    taken = as_taken(*map(value_of, (total, *operands[1:])))
    if reason := kernels.all_reduce_norm_declines(*taken, group.ranks):
        raise FusionDeclined(reason)

    def kernel(*values: Any) -> Any:
        *tensors, after = values
        return kernels.all_reduce_norm(*as_taken(*tensors), *norm.settings, group.name, group.ranks, after)

    normed, summed, mean, rstd = norm.results
    chain.insert("all_reduce_norm", start, kernel, operands, [normed, summed if others else wait, mean, rstd])
    if norm.reader.target is _NORM:
        chain.fuser.withdraw(norm.reader)
