"""The loss kernel that also makes the gradients: three products, where recomputing the logits takes four."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tpcompile.compat import collectives
from tpcompile_kernels import loss as kernels

from ..ir.node import collective_of, info, set_info
from ..ir.program import arg, is_wait, value_of
from ..ir.recorder import traced_size
from .loss_match import LogSoftmax, Loss, LossBackward, collectives_between, needed_since, row_sums
from .matching import FusionDeclined, shape
from .unit_gradient import at_unit_gradient


def with_gradients(site: Loss, backward: LossBackward, require: Callable[[], None]) -> list[fx.Node]:
    """A forward that also makes the gradients. Returns the statistics."""
    fuser, softmax, head, softcap, pick = site
    if value_of(head.x).dtype == torch.float16:
        raise FusionDeclined("in float16 the gradients need the loss's scale, which only backward knows")
    if softmax.peak.meta.get("recompute") is not None:
        raise FusionDeclined("it is checkpointed, and so is to keep nothing for backward")
    start = _merging_collective(softmax)
    after = start and _collective_before(fuser.graph, start, softmax.peak, head.x)
    fuser.bring_before(softmax.peak, [head.bias, arg(pick, 2)])
    equal = {node: row_sums(fuser, node, matrix) for node, matrix in backward.sums.items()}
    factor, columns = at_unit_gradient(fuser, softmax.peak, [*backward.one_hot, backward.total], equal)
    try:
        require()
    except FusionDeclined:
        if start:
            fuser.all_vote(start, False)
        raise
    if start and not fuser.all_vote(start, True):
        raise FusionDeclined("another rank does not make its gradients in forward")
    group = (collective_of(start).group, collective_of(start).axis.size) if start else (None, 1)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None, after: Any, *columns: Tensor) -> Any:
        picks, target, scale, uniform, total = (column.flatten() for column in columns)
        factors = x, head.own_weight(weight), head.own_bias(bias)
        vectors = picks.long(), target, -total, scale, uniform
        return kernels.head_loss_forward_backward(
            *factors, *vectors, softcap, backward.needs_weight, *group, after
        )

    def scaled(factor: Tensor, *gradients: Tensor) -> Any:
        return backward.as_stored(*(gradient.float() * factor.reshape(()) for gradient in gradients))

    operands = [head.x, head.weight, head.bias, after, arg(pick, 2), *columns]
    results = fuser.insert("head_loss_forward_backward", kernel, operands, [softmax.peak, *[None] * 6])
    call = arg(results[0], 0)
    call.meta["partitioner_tag"] = "must_be_in_forward"
    if start:
        collective_of(start).loss_gathers = _gathered_bytes(head.x, group[1])
        set_info(call, communicates_inside=True)
    fuser.replace(scaled, [factor, *results[4:]], backward.gradients)
    return results[:4]


def _merging_collective(softmax: LogSoftmax) -> fx.Node | None:
    """The all-reduce of the rows' maxima, or None if this rank has the full vocabulary."""
    of_peaks = collectives_between(softmax.peak, softmax.shift)
    of_totals = collectives_between(softmax.total, softmax.log_total)
    starts = [*of_peaks, *of_totals]
    are_ours = all(x.target is collectives.all_reduce.default and info(x).collective for x in starts)
    is_one_sum = are_ours and len(of_peaks) == len(of_totals) <= 1
    is_one_sum = is_one_sum and len({collective_of(x).axis for x in starts}) <= 1
    if not is_one_sum or str(softmax.result.meta.get("original_aten")) != "aten._log_softmax.default":
        raise FusionDeclined("its softmax is not PyTorch's, over a vocabulary that at most one axis splits")
    return next(iter(of_peaks), None)


def _collective_before(graph: fx.Graph, start: fx.Node, peak: fx.Node, x: fx.Node) -> fx.Node | None:
    """The result of the collective before `start`, unless `x` depends on it already.

    The kernel takes it as an operand, so that its own gathers come at the same point on all ranks.
    """
    number = collective_of(start).number - 1
    previous = (x for x in graph.nodes if (each := info(x).collective) and each.number == number)
    wait = next((wait for node in previous for wait in node.users if is_wait(wait)), None)
    if wait is None or wait in needed_since(wait, x):
        return None
    if wait > peak:
        raise FusionDeclined("a collective lies between its parts")
    return wait


def _gathered_bytes(x: fx.Node, ranks: int) -> tuple[int, ...]:
    """The kernel gathers one fp32 log-sum-exp for each token, chunk by chunk."""
    tokens = traced_size(shape(x)[0])
    step = kernels.chunk_tokens(tokens, value_of(x).device)
    return tuple(4 * ranks * min(step, tokens - first) for first in range(0, tokens, step))
