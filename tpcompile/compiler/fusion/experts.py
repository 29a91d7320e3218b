"""The ops of a mixture of experts become kernels, if those know its activation."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from tpcompile.experts.ops import EXPERTS_BACKWARD, EXPERTS_FORWARD, EXPERTS_OUTER
from tpcompile_kernels import experts as kernels
from tpcompile_kernels.experts.workloads import ExpertsWorkload
from tpcompile_kernels.operands import ceil_div

from ..ir.program import named_arguments, value_of
from ..ir.recorder import traced_size
from .expert_activation import activation_in
from .fuser import Fuser
from .matching import FusionDeclined


def fuse(fuser: Fuser) -> None:
    fused = set()  # the offsets, which all the ops of one mixture read
    for node in fuser.find(EXPERTS_FORWARD):
        with fuser.attempt("experts", node):
            _replace_forward(fuser, node)
            fused.add(named_arguments(node)["offsets"])
    for node in sorted({user for offsets in fused for user in offsets.users}):
        if node.target in (EXPERTS_BACKWARD, EXPERTS_OUTER):
            with fuser.attempt("experts_backward", node):
                (_replace_backward if node.target is EXPERTS_BACKWARD else _replace_outer)(fuser, node)


def _replace_forward(fuser: Fuser, node: fx.Node) -> None:
    *operands, packing, formula = named_arguments(node).values()
    _, scores, order, _, w_in, w_up, b_in, w_out, b_out = _values(operands)
    activation = activation_in(formula, is_gated=packing != "plain")
    y, hidden = _results(node, 2)
    save, choices = hidden is not None, max(1, traced_size(scores.shape[1]))
    fuser.require(
        named_arguments(node)["w_in"],  # unlike x, it has no size that depends on data
        kernels.experts_declines(*_values([*operands, packing])),
        ExpertsWorkload,
        training=save,
        # Of a token that was sent here, only some choices have rows.
        tokens=max(1, ceil_div(traced_size(order.shape[0]), choices)),
        choices=choices,
        experts=max(1, traced_size(w_in.shape[0])),
        width=w_in.shape[2],
        hidden=w_out.shape[2],
        packing=packing,
        separate=w_up is not None,
        bias=b_in is not None or b_out is not None,
        transposed=traced_size(w_in.stride(1)) < traced_size(w_in.stride(2)),
        **activation._asdict(),
    )
    forward = _with(kernels.experts_forward, packing, *activation, save)
    fuser.insert("experts_forward", forward, operands, [y, hidden], node)


def _replace_backward(fuser: Fuser, node: fx.Node) -> None:
    *operands, packing, formula = named_arguments(node).values()
    if reason := kernels.experts_backward_declines(*_values([*operands, packing])):
        raise FusionDeclined(reason)
    backward = _with(kernels.experts_backward, packing, *activation_in(formula, is_gated=packing != "plain"))
    fuser.insert("experts_backward", backward, operands, _results(node, 4), node)


def _replace_outer(fuser: Fuser, node: fx.Node) -> None:
    *operands, transposed = named_arguments(node).values()
    if reason := kernels.experts_outer_declines(*_values(operands)):
        raise FusionDeclined(reason)
    fuser.insert(
        "experts_outer", lambda *values: [kernels.experts_outer(*values, transposed)], operands, [node]
    )


def _values(operands: list[Any]) -> Any:
    return fx.map_arg(operands, value_of)


def _with(kernel: Callable[..., Sequence[Tensor]], *settings: Any) -> Callable[..., Sequence[Tensor]]:
    return lambda *tensors: kernel(*tensors, *settings)


def _results(node: fx.Node, count: int) -> list[fx.Node | None]:
    """None for those that nothing reads."""
    picks = {user.args[1]: user for user in node.users if user.target is operator.getitem and user.users}
    return [picks.get(index) for index in range(count)]
