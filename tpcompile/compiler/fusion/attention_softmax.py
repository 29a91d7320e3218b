"""Reads attention's softmax, with what models put around it, and finds its backward.

From the scores to the weights there may be, in this order:

1. one more column, the sinks
2. the subtraction of each row's maximum, which the softmax then repeats
3. the softmax
4. zeros for the rows that are all -inf, as in SDPA's math backend
5. a slice that drops the sinks' column
"""

import math
import operator
from typing import Any, NamedTuple

from torch import fx

from tpcompile.compat import aten

from ..ir.program import arg, is_tensor, named_arguments, tensor_operands, value_of
from .matching import (
    DIVIDES,
    MULTIPLIES,
    FusionDeclined,
    constant_of,
    is_forward,
    is_plain_sum,
    keeps_rows,
    origin,
    other_operand,
    readers,
    reduces_columns,
    same,
    shape,
    spellings,
)
from .probe import SOFTMAX, Probe

_DEPTH = 8  # of the ops between a row's sum and the gradient of its maximum


class Softmax(NamedTuple):
    scores: fx.Node
    logits: fx.Node  # before step 3
    probabilities: fx.Node  # after step 3
    zeroed: fx.Node  # after step 4
    weights: fx.Node
    sinks: fx.Node | None
    first_key: int  # 1 if the sinks' column comes first


class SoftmaxGradients(NamedTuple):
    weights: fx.Node | None = None
    scores: fx.Node | None = None
    sinks: fx.Node | None = None


def softmax_at(peak: fx.Node) -> Softmax | None:
    """The one that subtracts `peak`, a row maximum, if there is one."""
    logits = arg(peak, 0)
    if not reduces_columns(peak) or len(shape(logits)) < 3:
        return None
    if any(readers(shifted, aten.amax.default) for shifted in readers(peak, aten.sub.Tensor)):
        return None  # this is step 2
    probe = Probe(logits, SOFTMAX)
    formulas = probe.explore([logits], "forward")
    probabilities = next((x for x in formulas if probe.equals(x, probe.x.softmax(1))), None)
    if probabilities is None:
        return None
    scores, zeroed = _before_shift(logits), _with_empty_rows_zeroed(probabilities, logits)
    joined = origin(scores)
    parts = arg(joined, 0) if joined.target is aten.cat.default else []
    if len(parts) == 2 and _is_last_dim(joined):
        for first_key, (narrow, sinks) in enumerate((parts, parts[::-1])):
            weights = _columns(zeroed, first_key, shape(narrow)[-1]) if same(shape(sinks)[-1], 1) else None
            if weights is not None:
                return Softmax(narrow, logits, probabilities, zeroed, weights, sinks, first_key)
    return Softmax(scores, logits, probabilities, zeroed, zeroed, None, 0)


def _before_shift(logits: fx.Node) -> fx.Node:
    shifted = origin(logits)
    if shifted.target is not aten.sub.Tensor or shifted.kwargs or len(tensor_operands(shifted)) != 2:
        return logits
    peak = origin(arg(shifted, 1))
    peak = arg(peak, 0) if peak.target is operator.getitem and arg(peak, 1) == 0 else peak
    is_peak = peak.target in (aten.max.dim, aten.amax.default) and named_arguments(peak)["keepdim"]
    is_own = is_peak and origin(arg(peak, 0)) is origin(arg(shifted, 0))
    return arg(shifted, 0) if is_own and _reduces_last_dim(peak) else logits


def _reduces_last_dim(node: fx.Node) -> bool:
    return reduces_columns(node) if isinstance(named_arguments(node)["dim"], list) else _is_last_dim(node)


def _is_last_dim(node: fx.Node) -> bool:
    ndim = len(shape(tensor_operands(node)[0]))
    return named_arguments(node)["dim"] % ndim == ndim - 1


def _with_empty_rows_zeroed(probabilities: fx.Node, logits: fx.Node) -> fx.Node:
    """Looks for `where(~(~(logits == -inf)).any(-1), 0, probabilities)`."""
    for where in filter(is_forward, readers(probabilities, aten.where.self)):
        steps = [origin(arg(where, 0))]
        for op in (aten.logical_not.default, aten.any.dim, aten.logical_not.default, aten.eq.Scalar):
            if steps[-1].target is not op:
                break
            steps.append(arg(steps[-1], 0))
        else:
            _, reduction, _, equality, tested = steps
            is_empty = _is_last_dim(reduction) and named_arguments(reduction)["keepdim"]
            is_empty = is_empty and arg(equality, 1) == -math.inf and origin(tested) is origin(logits)
            if is_empty and constant_of(arg(where, 1)) == 0:
                return where
    return probabilities


def _starts_at(node: fx.Node, start: Any, width: Any) -> bool:
    """Of a slice, or of its gradient, within `width` columns."""
    named = named_arguments(node)
    given = 0 if named["start"] is None else value_of(named["start"])
    return _is_last_dim(node) and named["step"] == 1 and (same(given, start) or same(given + width, start))


def _columns(matrix: fx.Node, start: Any, count: Any) -> fx.Node | None:
    """The slice that takes these, in the same phase."""
    slices = (x for x in readers(matrix, aten.slice.Tensor) if is_forward(x) == is_forward(matrix))
    return next(
        (x for x in slices if same(shape(x)[-1], count) and _starts_at(x, start, shape(matrix)[-1])), None
    )


class _Probe(Probe):
    def take_for(self, node: fx.Node, other: fx.Node) -> None:
        """`node` is known to have the value of `other`."""
        self._values[node] = self.value(other)


def gradients_of(softmax: Softmax) -> SoftmaxGradients:
    """Each is None if backward does not compute it as autograd would."""
    probe = _Probe(softmax.logits, SOFTMAX)
    if probe.value(softmax.probabilities) is None:
        raise FusionDeclined("it does not compute in bfloat16, float16 or float32")
    for node in filter(is_forward, spellings(softmax.zeroed)):
        probe.take_for(node, softmax.probabilities)
    incoming, found = probe.gradients(softmax.probabilities, [softmax.logits])
    if incoming is None or found[softmax.logits].addends:
        return SoftmaxGradients()
    gradient = _with_gradient_of_shift(found[softmax.logits].node)
    if softmax.sinks is None:
        return SoftmaxGradients(incoming, gradient)
    keys, first_key = shape(softmax.scores)[-1], softmax.first_key
    is_padded = incoming.target is aten.slice_scatter.default and constant_of(arg(incoming, 0)) == 0
    if not (
        is_padded and _starts_at(incoming, first_key, keys + 1) and same(shape(arg(incoming, 1))[-1], keys)
    ):
        return SoftmaxGradients()
    of_sinks = _columns(gradient, 0 if first_key else keys, 1)
    return SoftmaxGradients(origin(arg(incoming, 1)), _columns(gradient, first_key, keys), of_sinks)


def _with_gradient_of_shift(gradient: fx.Node) -> fx.Node:
    """Step 2 adds a multiple of each row's sum, which is 0 for the gradient of a softmax's input."""
    for total in filter(is_plain_sum, gradient.users):
        if _scales_row_sums(other_operand(total, gradient), origin(gradient), _DEPTH):
            return total
    return gradient


def _scales_row_sums(node: Any, matrix: fx.Node, depth: int) -> bool:
    if not depth or not is_tensor(node):
        return False
    if node.target is aten.sum.dim_IntList:
        summed = origin(arg(node, 0), lambda x: keeps_rows(x) or x.target is aten.neg.default)
        return reduces_columns(node) and summed is matrix
    if node.target is aten.scatter.src:
        factors = [arg(node, 3)] if constant_of(arg(node, 0)) == 0 else []
    elif node.target in (*DIVIDES, aten.neg.default, aten.expand.default) or keeps_rows(node):
        factors = [arg(node, 0)]
    else:
        factors = list(node.args) if node.target in MULTIPLIES else []
    return any(_scales_row_sums(factor, matrix, depth - 1) for factor in factors)
