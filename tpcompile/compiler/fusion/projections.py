"""Linear layers in the graph, and the products of their backward that share a factor."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tpcompile.compat import aten
from tpcompile_kernels import projection as kernels
from tpcompile_kernels.projection.main_loop import MAX_PROJECTIONS

from ..ir.program import arg, named_arguments, tensor_operands, value_of
from .fuser import Fuser
from .matching import (
    SPLITS,
    FusionDeclined,
    as_rows,
    is_plain_sum,
    is_transpose,
    is_vector_for,
    keeps_rows,
    only_reader,
    origin,
    products_of,
    readers,
    same,
    shape,
)

PRODUCTS = (aten.mm.default, aten.addmm.default)


class Projection(NamedTuple):
    """`result` is the columns `start` to `stop` of `x @ weight + bias`, which `product` computes."""

    result: fx.Node
    product: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    start: int
    stop: int

    @property
    def features(self) -> int:
        return self.stop - self.start

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is stored inputs first."""
        return same(value_of(self.weight).stride(1), 1)

    def own_weight(self, weight: Tensor) -> Tensor:
        """As the kernels take it: outputs first."""
        return weight.t()[self.start : self.stop]

    def own_bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.flatten()[self.start : self.stop]


def projection_at(node: fx.Node) -> Projection | None:
    node = origin(node)
    if node.target in PRODUCTS:
        *bias, x, weight = tensor_operands(node)
        features = shape(node)[1]
        is_plain = not node.kwargs and all(is_vector_for(each, node) for each in bias)
        if is_plain and isinstance(features, int):
            return Projection(node, node, x, weight, bias[0] if bias else None, 0, features)
    elif node.target is aten.add.Tensor and not node.kwargs:
        rows, bias = arg(node, 0), arg(node, 1)
        if isinstance(rows, fx.Node) and is_vector_for(bias, rows) and origin(rows).target is aten.mm.default:
            whole = projection_at(rows)
            if whole is not None and value_of(bias).dtype == value_of(whole.x).dtype:
                return whole._replace(result=node, bias=bias)
    elif (sliced := _column_range(node)) is not None and (whole := projection_at(sliced[0])) is not None:
        start = whole.start + sliced[1]
        return whole._replace(result=node, start=start, stop=start + shape(node)[-1])
    return None


def _column_range(node: fx.Node) -> tuple[fx.Node, int] | None:
    """What `node` is a run of columns of, and the first of them."""
    if node.target is operator.getitem and (sliced := arg(node, 0)).target in SPLITS:
        start = sum(part.shape[-1] for part in value_of(sliced)[: arg(node, 1)])
    elif node.target is aten.slice.Tensor and named_arguments(sliced := node)["step"] == 1:
        start = named_arguments(node)["start"] or 0
    else:
        return None
    sizes = shape(arg(sliced, 0))
    is_static = all(isinstance(size, int) for size in (start, sizes[-1], shape(node)[-1]))
    if not is_static or named_arguments(sliced)["dim"] % len(sizes) != len(sizes) - 1:
        return None
    return arg(sliced, 0), slice(start, None).indices(sizes[-1])[0]


def share_an_input(projections: Sequence[Projection]) -> bool:
    return len({(origin(each.x), value_of(each.x).dtype) for each in projections}) == 1


def fuse_gradients(fuser: Fuser, name: str, projections: Sequence[Projection]) -> None:
    """One kernel for the input's gradient, and one for the weights'."""
    distinct = list({each.product: each for each in projections}.values())
    if len(distinct) > 1:
        with fuser.attempt(f"{name}_backward_input", distinct[0].product):
            _fuse_input_gradient(fuser, f"{name}_backward_input", distinct)
        with fuser.attempt(f"{name}_backward_weight", distinct[0].product):
            _fuse_weight_gradients(fuser, f"{name}_backward_weight", distinct[0].x)


def terms_of(node: fx.Node) -> list[fx.Node]:
    """The addends of the sum that ends in `node`. It stops at a subtotal that has other readers."""
    if not (is_plain_sum(node) or keeps_rows(node)):
        return [node]
    return [term for x in tensor_operands(node) for term in (terms_of(x) if len(x.users) == 1 else [x])]


def _fuse_input_gradient(fuser: Fuser, name: str, projections: Sequence[Projection]) -> None:
    products = [products_of(each.weight, 1, transposed=True) for each in projections]
    for first in products[0]:
        total: fx.Node | None = first
        while total is not None and not all(set(terms_of(total)) & set(each) for each in products):
            user = only_reader(total)
            total = user if user is not None and (is_plain_sum(user) or keeps_rows(user)) else None
        if total is not None and total.users:
            terms = terms_of(total)
            ours = [next(term for term in terms if term in each) for each in products]
            for term in set(ours):
                terms.remove(term)
            ours = sorted(set(ours))
            if len(ours) > 1:
                grads, weights = ([arg(term, side) for term in ours] for side in (0, 1))
                fuser.insert(name, _sum_of_products, [grads, weights, terms], [total])


def _sum_of_products(grads: list[Tensor], weights: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [sum(map(as_rows, others), kernels.projection_backward_input(grads, weights))]


def _fuse_weight_gradients(fuser: Fuser, name: str, x: fx.Node) -> None:
    """Where the tokens are divided into parts, these products read all the parts joined."""
    for whole in [x, *readers(origin(x), aten.cat.default)]:
        products = [
            product for product in products_of(whole, 1) if product.users and is_transpose(arg(product, 0))
        ]
        products = [each for each in products if value_of(each).dtype == value_of(x).dtype][:MAX_PROJECTIONS]
        if len(products) > 1:
            grads = [arg(arg(product, 0), 0) for product in products]
            fuser.insert(name, kernels.projection_backward_weight, [grads, arg(products[0], 1)], products)


def require_all_columns(projections: Sequence[Projection]) -> None:
    """A product that had to stay for its other columns would be computed twice."""
    for product in {each.product for each in projections}:
        if sum(each.features for each in projections if each.product is product) != shape(product)[1]:
            raise FusionDeclined("other ops read the rest of its projection's columns")


def described(projections: Sequence[Projection]) -> dict[str, Any]:
    """The fields that the workloads of all projections have."""
    tokens, width = shape(projections[0].x)
    has_bias = any(each.bias is not None for each in projections)
    return {"tokens": tokens, "width": width, "bias": has_bias, "transposed": projections[0].is_transposed}


def kernel_weights(projections: Sequence[Projection]) -> list[torch.Tensor]:
    return [each.own_weight(value_of(each.weight)) for each in projections]


def is_trained(projections: Sequence[Projection]) -> bool:
    return any(
        products_of(each.weight, 1, True) or products_of(each.x, 1) or products_of(each.x, 0, True)
        for each in projections
    )
