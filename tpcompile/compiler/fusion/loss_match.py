"""Finds a cross-entropy in a rank's graph, and its backward."""

from typing import Any, NamedTuple

from torch import Tensor, fx

from tpcompile.compat import aten

from ..ir.program import arg, is_tensor, starts_collective
from .fuser import Fuser
from .matching import (
    FusionDeclined,
    is_forward,
    keeps_rows,
    origin,
    products_of,
    readers,
    reduces_columns,
    reduces_rows,
    same_sizes,
    shape,
)
from .one_hot import OneHot, read_one_hot, row_sum
from .probe import Probe
from .projections import Projection

_OTHER_BACKWARD = "its backward is not just cross-entropy's"


class LogSoftmax(NamedTuple):
    """`result = logits - shift - log_total`, where those two come from all ranks' `peak` and `total`."""

    peak: fx.Node
    shifted: fx.Node
    total: fx.Node
    result: fx.Node

    @property
    def shift(self) -> fx.Node:
        return arg(self.shifted, 1)

    @property
    def log_total(self) -> fx.Node:
        return arg(self.result, 1)


class LossBackward(NamedTuple):
    """The gradient of the capped logits is `one_hot - softmax * total`."""

    one_hot: OneHot
    total: fx.Node
    sums: dict[fx.Node, OneHot]  # over the rows of matrices like `one_hot`
    gradients: list[fx.Node | None]  # of x, the weight and the bias
    transposes_weight: bool

    @property
    def needs_weight(self) -> bool:
        return any(self.gradients[1:])

    def as_stored(self, dx: Tensor, dw: Tensor, db: Tensor) -> tuple[Tensor, ...]:
        return dx, dw.t() if self.transposes_weight else dw, db


class Loss(NamedTuple):
    fuser: Fuser
    softmax: LogSoftmax
    head: Projection
    softcap: float
    pick: fx.Node


def collectives_between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    reached = {first}
    for node in sorted(needed_since(first, last)):
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return sorted(filter(starts_collective, reached))


def needed_since(first: fx.Node, last: fx.Node) -> set[fx.Node]:
    """What `last` is computed from, as far back as `first` stands in the graph."""
    needed, stack = set[fx.Node](), [last]
    while stack:
        if (node := stack.pop()) >= first and node not in needed:
            needed.add(node)
            stack += node.all_input_nodes
    return needed


def is_weighted(node: fx.Node) -> bool:
    return keeps_rows(node) or node.target is aten.mul.Tensor


def is_column(node: Any, matrix: fx.Node) -> bool:
    return is_tensor(node) and same_sizes(shape(node), (*shape(matrix)[:-1], 1))


def _less_a_column(node: fx.Node) -> fx.Node | None:
    differences = (x for x in node.users if x.target is aten.sub.Tensor and not x.kwargs and is_forward(x))
    return next((x for x in differences if arg(x, 0) is node and is_column(arg(x, 1), node)), None)


def column_sums(node: fx.Node) -> list[fx.Node]:
    return [x for x in readers(node, aten.sum.dim_IntList) if reduces_columns(x)]


def log_softmax_at(peak: fx.Node) -> LogSoftmax | None:
    shifted = _less_a_column(arg(peak, 0)) if reduces_columns(peak) else None
    if shifted is None or (result := _less_a_column(shifted)) is None:
        return None
    totals = [total for x in readers(shifted, aten.exp.default) for total in column_sums(x)]
    return LogSoftmax(peak, shifted, totals[0], result) if totals else None


def read_backward(fuser: Fuser, softmax: LogSoftmax, head: Projection) -> LossBackward | None:
    """As PyTorch decomposes that of `log_softmax`: `grad - exp(result) * sum(grad)`."""
    weights = [x for x in readers(softmax.result, aten.exp.default) if not is_forward(x)]
    if not weights:
        return None
    logits, scaled = arg(softmax.peak, 0), readers(weights[0], aten.mul.Tensor)
    differences = [x for each in scaled for x in readers(each, aten.sub.Tensor) if not x.kwargs]
    if len(differences) != 1 or origin(arg(differences[0], 1)) is not scaled[0]:
        raise FusionDeclined(_OTHER_BACKWARD)
    grad = grad_product = differences[0]
    if origin(logits) is not head.result:
        _, found = Probe(head.result).gradients(logits, [head.result], grad)
        if not found or found[head.result].addends:
            raise FusionDeclined(_OTHER_BACKWARD)
        grad_product = origin(found[head.result].node)
    if not is_column(total := arg(scaled[0], 1), logits):
        raise FusionDeclined(_OTHER_BACKWARD)
    parts = read_one_hot(fuser, arg(grad, 0))
    sums = {each: part for node, part in parts.items() for each in column_sums(node)}
    dx = set(products_of(grad_product, 0)) & set(products_of(head.weight, 1, transposed=True))
    dw = set(products_of(grad_product, 0, transposed=True)) & set(products_of(head.x, 1))
    dw_transposed = set(products_of(grad_product, 1)) & set(products_of(head.x, 0, transposed=True))
    db = [x for x in readers(grad_product, aten.sum.dim_IntList) if head.bias and reduces_rows(x)]
    gradients = [min(each, default=None) for each in (dx, dw_transposed or dw, db)]
    return LossBackward(parts[origin(arg(grad, 0))], total, sums, gradients, bool(dw_transposed))


def row_sums(fuser: Fuser, node: fx.Node, matrix: OneHot) -> fx.Node:
    width = shape(arg(node, 0))[-1]
    return fuser.emit(node, lambda *xs: row_sum(OneHot(*xs), width).reshape(shape(node)), *matrix)
