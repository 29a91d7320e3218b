"""`silu(x @ gate.T) * (x @ up.T)` becomes one GEMM, and so do the two pairs of products in its backward."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ...torch_internals import aten
from ..program import arg, is_tensor, tensor_operands, value_of
from .fuser import Fuser


class Projection(NamedTuple):
    """`x @ weight + bias`, where `result` may have the rows unflattened."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None


def fuse(fuser: Fuser) -> None:
    for silu in fuser.find(aten.silu.default):
        if (gate := _projection(arg(silu, 0))) is None:
            continue
        for product, other in _products_with(silu):
            if (up := _projection(other)) is not None and up.result is not gate.result:
                if fuser.accepts("swiglu", product, gate.x, functools.partial(_declines, gate, up)):
                    _replace(fuser, silu, product, gate, up)
                break


def _projection(result: fx.Node) -> Projection | None:
    node = result
    while node.target is aten.view.default:
        node = arg(node, 0)
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    if str(value_of(result).shape[-1:]) != str(value_of(node).shape[-1:]):
        return None
    *bias, x, weight = tensor_operands(node)
    return Projection(result, x, weight, bias[0] if bias else None)


def _products_with(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """Each element-wise product of `node` with a tensor of its shape and dtype, and that tensor."""
    pairs = [(user, arg(user, arg(user, 0) is node)) for user in node.users if user.target is aten.mul.Tensor]
    return [(product, other) for product, other in pairs if is_tensor(other) and _type(other) == _type(node)]


def _type(node: fx.Node) -> tuple[str, torch.dtype]:
    return str(value_of(node).shape), value_of(node).dtype


def _declines(gate: Projection, up: Projection) -> str | None:
    from tpcompile_kernels.mlp import swiglu_declines

    if gate.x is not up.x:
        return "the gate and up projections read different inputs"
    x, w_gate, w_up = map(value_of, (gate.x, gate.weight, up.weight))
    if any(p.bias is not None and str(value_of(p.bias).shape) != str(w_gate.shape[1:]) for p in (gate, up)):
        return "a bias is not one value per output feature"
    return swiglu_declines(x, w_gate.t(), w_up.t())


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)


def _replace(fuser: Fuser, silu: fx.Node, product: fx.Node, gate: Projection, up: Projection) -> None:
    from tpcompile_kernels import mlp

    backward = list(_activation_gradients(silu, gate.result, up.result))
    save = any(user > product for node in (gate.result, up.result) for user in node.users)

    def forward(x: Any, w_gate: Any, w_up: Any, b_gate: Any, b_up: Any) -> Any:
        return mlp.swiglu_forward(x, w_gate.t(), w_up.t(), b_gate, b_up, save)

    operands = [gate.x, gate.weight, up.weight, gate.bias, up.bias]
    saved = [gate.result, up.result] if save else [None, None]
    _, *kept = fuser.insert("swiglu_forward", product, forward, operands, [product, *saved])
    for grad, *old in backward:
        grads = fuser.insert(
            "swiglu_backward", min(old), lambda *xs: mlp.swiglu_backward(*map(_rows, xs)), [grad, *kept], old
        )
        _fuse_input_gradient(fuser, *grads)
        _fuse_weight_gradients(fuser, *grads)


def _activation_gradients(
    silu: fx.Node, gate: fx.Node, up: fx.Node
) -> Iterator[tuple[fx.Node, fx.Node, fx.Node]]:
    """The product's gradient `g`, with `silu_backward(g * up, gate)` and `g * silu(gate)`."""
    for scaled, grad in _products_with(up):
        for grad_gate in scaled.users:
            if grad_gate.target is aten.silu_backward.default and grad_gate.args == (scaled, gate):
                yield from (
                    (grad, grad_gate, grad_up) for grad_up, other in _products_with(silu) if other is grad
                )


def _through_views(node: fx.Node) -> list[fx.Node]:
    """`node` and its reshapes that keep the last dimension."""
    views = [
        u
        for u in node.users
        if u.target is aten.view.default and str(value_of(u).shape[-1:]) == str(value_of(node).shape[-1:])
    ]
    return [node, *(found for view in views for found in _through_views(view))]


def _left_products(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is aten.mm.default and arg(user, 0) is node]


def _fuse_input_gradient(fuser: Fuser, grad_gate: fx.Node, grad_up: fx.Node) -> None:
    from tpcompile_kernels import mlp

    def kernel(d_gate: Any, d_up: Any, w_gate: Any, w_up: Any) -> list[torch.Tensor]:
        return [mlp.swiglu_backward_input(d_gate, d_up, w_gate, w_up)]

    gate_terms, up_terms = (
        {
            term: mm
            for rows in _through_views(grad)
            for mm in _left_products(rows)
            for term in _through_views(mm)
        }
        for grad in (grad_gate, grad_up)
    )
    for term, gate_mm in gate_terms.items():
        for total in [user for user in term.users if user.target is aten.add.Tensor and not user.kwargs]:
            other = arg(total, arg(total, 0) is term)
            if (up_mm := up_terms.get(other)) is not None and _type(other) == _type(term):
                operands = [arg(gate_mm, 0), arg(up_mm, 0), arg(gate_mm, 1), arg(up_mm, 1)]
                fuser.insert("swiglu_backward_input", total, kernel, operands, [total])


def _transposed_products(grad: fx.Node) -> list[fx.Node]:
    """Each `grad.T @ x`."""
    matrices = [rows for rows in _through_views(grad) if value_of(rows).ndim == 2]
    flipped = [
        u
        for rows in matrices
        for u in rows.users
        if u.target is aten.permute.default and list(arg(u, 1)) == [1, 0]
    ]
    return [mm for transposed in flipped for mm in _left_products(transposed)]


def _fuse_weight_gradients(fuser: Fuser, grad_gate: fx.Node, grad_up: fx.Node) -> None:
    from tpcompile_kernels import mlp

    def kernel(d_gate: Any, d_up: Any, x: Any) -> Any:
        return mlp.swiglu_backward_weight(_rows(d_gate), _rows(d_up), x)

    for gate_mm in _transposed_products(grad_gate):
        for up_mm in _transposed_products(grad_up):
            if arg(gate_mm, 1) is arg(up_mm, 1):
                operands = [grad_gate, grad_up, arg(gate_mm, 1)]
                fuser.insert(
                    "swiglu_backward_weight", min(gate_mm, up_mm), kernel, operands, [gate_mm, up_mm]
                )
