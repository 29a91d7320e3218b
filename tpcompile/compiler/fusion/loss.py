"""A projection to the vocabulary and its cross-entropy become kernels that never hold all the logits.

Only this rank's reductions over the logits are replaced. The collectives between them stay as they are.
Where it can, forward also makes the gradients, and spares backward from computing the logits again. That
takes collectives of its own, so the ranks vote on it.
"""

import functools
import math
from typing import Any

from torch import Tensor, fx

from tpcompile.compat import aten, collectives
from tpcompile_kernels import loss as kernels
from tpcompile_kernels.loss.workloads import HeadLossWorkload, MeanLossWorkload

from ..ir.node import info
from ..ir.program import arg, value_of
from .fuser import Fuser
from .loss_in_forward import with_gradients
from .loss_match import (
    LogSoftmax,
    Loss,
    LossBackward,
    collectives_between,
    column_sums,
    is_column,
    is_weighted,
    log_softmax_at,
    read_backward,
    row_sums,
)
from .matching import FusionDeclined, is_forward, origin, outlives, readers, shape
from .projections import PRODUCTS, projection_at
from .scores import read_scores


def fuse(fuser: Fuser) -> None:
    found = filter(None, map(log_softmax_at, fuser.find(aten.amax.default)))
    losses = [
        (x, picks[0]) for x in found if (picks := readers(x.result, aten.gather.default, through=is_weighted))
    ]
    shared = {start for softmax, _ in losses for start in collectives_between(softmax.peak, softmax.shift)}
    for start in fuser.find(collectives.all_reduce.default):
        if arg(start, 1) == "max" and info(start).collective and start not in shared:
            fuser.all_vote(start, False)  # this rank's vocabulary is empty, so its peers need not wait
    for softmax, pick in losses:
        with fuser.attempt("head_loss", softmax.result):
            _replace(fuser, softmax, pick, is_alone=len(losses) == 1)


def _replace(fuser: Fuser, softmax: LogSoftmax, pick: fx.Node, is_alone: bool) -> None:
    if origin(arg(pick, 0)) is not softmax.result:
        raise FusionDeclined("it has class weights")
    scores = read_scores(arg(softmax.peak, 0), PRODUCTS)
    head = projection_at(scores.product) if scores else None
    if scores is None or head is None or scores.masks or not math.isclose(scores.scale, 1, rel_tol=1e-12):
        raise FusionDeclined("its logits are gathered, or are not just a projection and perhaps a soft cap")
    matrix, dim, index = (arg(pick, i) for i in range(3))
    if len(shape(matrix)) != 2 or dim not in (1, -1) or not is_column(index, matrix):
        raise FusionDeclined("it does not pick one target for each token")
    backward = read_backward(fuser, softmax, head)
    forward = [softmax.peak, softmax.total, pick, *filter(is_forward, column_sums(softmax.result))]
    if outlives([head.product], [*forward, *(backward.gradients if backward else ())]):
        raise FusionDeclined(
            "the logits are returned, or read by other ops; compile a function of the loss alone"
        )
    tokens, width = shape(head.x)
    factors = value_of(head.x), head.own_weight(value_of(head.weight)), head.own_bias(value_of(head.bias))
    require = functools.partial(
        fuser.require,
        head.x,
        kernels.head_loss_declines(*factors),
        training=backward is not None,
        tokens=tokens,
        width=width,
        vocabulary=head.features,
        softcap=scores.softcap,
        bias=head.bias is not None,
    )
    match, statistics = Loss(fuser, softmax, head, scores.softcap, pick), None
    if backward:
        with fuser.attempt("head_loss_forward_backward", softmax.result):
            if not is_alone:
                raise FusionDeclined(
                    "the graph has several losses, and each would keep a gradient of its head"
                )
            statistics = with_gradients(match, backward, functools.partial(require, MeanLossWorkload))
    if statistics is None:
        require(HeadLossWorkload)
        statistics = _with_recomputation(match, backward)
    _replace_reductions(match, statistics, forward)
    for node, matrix in backward.sums.items() if backward else ():
        fuser.substitute(node, row_sums(fuser, node, matrix))


def _with_recomputation(match: Loss, backward: LossBackward | None) -> list[fx.Node]:
    """A forward that only computes the statistics, which are returned, and a backward that recomputes."""
    fuser, softmax, head, softcap, pick = match

    def forward_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Any:
        factors = x, head.own_weight(weight), head.own_bias(bias)
        return kernels.head_loss_forward(*factors, target[:, 0].long(), softcap)

    def backward_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, *columns: Tensor) -> Any:
        assert backward is not None
        target, scale, uniform, total, shift, log_total = (column.flatten() for column in columns)
        factors = (x, head.own_weight(weight), head.own_bias(bias))
        vectors = (shift + log_total, -total, scale, uniform)
        return backward.as_stored(
            *kernels.head_loss_backward(*factors, target, *vectors, softcap, backward.needs_weight)
        )

    factors = [head.x, head.weight, head.bias]
    statistics = fuser.insert(
        "head_loss_forward", forward_kernel, [*factors, arg(pick, 2)], [softmax.peak, None, None, None]
    )
    if backward:
        columns = [*backward.one_hot, backward.total, softmax.shift, softmax.log_total]
        fuser.insert("head_loss_backward", backward_kernel, [*factors, *columns], backward.gradients)
    return statistics


def _replace_reductions(match: Loss, statistics: list[fx.Node], old: list[fx.Node]) -> None:
    fuser, softmax, head, *_ = match
    _, total, pick, *sums = old

    def shifted_total(total: Tensor, peak: Tensor, shift: Tensor) -> Tensor:
        return total * (peak - shift.flatten()).exp()

    def log_probability(picked: Tensor, target: Tensor, shift: Tensor, log_total: Tensor) -> Tensor:
        # The gather moves nothing. It stays so that a target out of range fails as it did.
        picked = picked[:, None].expand(-1, head.features).gather(1, target)
        return picked - shift.view_as(picked) - log_total.view_as(picked)

    def log_probability_sum(logit_sum: Tensor, shift: Tensor, log_total: Tensor) -> Tensor:
        return logit_sum - head.features * (shift + log_total).flatten()

    peak, own_total, picked, logit_sum = statistics
    shift, log_total = softmax.shift, softmax.log_total
    fuser.substitute(total, fuser.emit(total, shifted_total, own_total, peak, shift))
    fuser.substitute(pick, fuser.emit(pick, log_probability, picked, arg(pick, 2), shift, log_total))
    for each in sums:
        fuser.substitute(each, fuser.emit(each, log_probability_sum, logit_sum, shift, log_total))
