"""The SwiGLU ops, their fakes and their domain. x is [M, K] and the weights are [N, K]."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile_kernels.domain import companion_declines, require, shape_declines, tensors_decline
from tpcompile_kernels.mlp import outputs
from tpcompile_kernels.mlp.activation import launch_backward
from tpcompile_kernels.mlp.backward import launch_backward_input, launch_backward_weight
from tpcompile_kernels.mlp.forward import launch_forward
from tpcompile_kernels.operands import MAX_ROW_STRIDE
from tpcompile_kernels.runtime import runner_for


def _matrices_decline(**matrices: Tensor) -> str | None:
    if reason := tensors_decline(2, **matrices):
        return reason
    for name, matrix in matrices.items():
        widths = matrix.shape if name.startswith("w_") else matrix.shape[1:]
        if any(statically_known_true(width > MAX_ROW_STRIDE) for width in widths):
            return f"{name} has more than {MAX_ROW_STRIDE} features"
    return None


def swiglu_declines(x: Tensor, w_gate: Tensor, w_up: Tensor) -> str | None:
    """Why the ops cannot take these tensors, or None. It adds no guard."""
    return (
        _matrices_decline(x=x, w_gate=w_gate, w_up=w_up)
        or shape_declines("w_gate", w_gate, (w_gate.shape[0], x.shape[1]))
        or shape_declines("w_up", w_up, w_gate.shape)
    )


def _check_forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Tensor | None, b_up: Tensor | None
) -> None:
    require("swiglu_forward", swiglu_declines(x, w_gate, w_up))
    for name, bias in (("b_gate", b_gate), ("b_up", b_up)):
        if bias is not None:
            require("swiglu_forward", companion_declines(name, bias, w_gate.shape[:1], x.dtype, x.device))


@torch.library.custom_op("tpcompile_kernels::swiglu_forward", mutates_args=())
def swiglu_forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Tensor | None, b_up: Tensor | None, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """silu(gate) * up, then gate and up themselves if `save`, and else two tensors of shape [0]."""
    _check_forward(x, w_gate, w_up, b_gate, b_up)
    return launch_forward(runner_for(x.device), x, w_gate, w_up, b_gate, b_up, save)


@swiglu_forward.register_fake
def _fake_forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Tensor | None, b_up: Tensor | None, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _check_forward(x, w_gate, w_up, b_gate, b_up)
    return outputs.forward_outputs(x, w_gate, save)


def _check_backward(grad_hidden: Tensor, gate: Tensor, up: Tensor) -> None:
    require(
        "swiglu_backward",
        tensors_decline(2, gate=gate, up=up, grad_hidden=grad_hidden)
        or shape_declines("up", up, gate.shape)
        or shape_declines("grad_hidden", grad_hidden, gate.shape),
    )


@torch.library.custom_op("tpcompile_kernels::swiglu_backward", mutates_args=())
def swiglu_backward(grad_hidden: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up."""
    _check_backward(grad_hidden, gate, up)
    return launch_backward(runner_for(gate.device), grad_hidden, gate, up)


@swiglu_backward.register_fake
def _fake_backward(grad_hidden: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    _check_backward(grad_hidden, gate, up)
    return outputs.activation_gradients(gate)


def _check_backward_input(grad_gate: Tensor, grad_up: Tensor, w_gate: Tensor, w_up: Tensor) -> None:
    require(
        "swiglu_backward_input",
        _matrices_decline(grad_gate=grad_gate, grad_up=grad_up, w_gate=w_gate, w_up=w_up)
        or shape_declines("grad_up", grad_up, grad_gate.shape)
        or shape_declines("w_gate", w_gate, (grad_gate.shape[1], w_gate.shape[1]))
        or shape_declines("w_up", w_up, w_gate.shape),
    )


@torch.library.custom_op("tpcompile_kernels::swiglu_backward_input", mutates_args=())
def swiglu_backward_input(grad_gate: Tensor, grad_up: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """grad_gate @ w_gate + grad_up @ w_up, rounded once."""
    _check_backward_input(grad_gate, grad_up, w_gate, w_up)
    return launch_backward_input(runner_for(grad_gate.device), grad_gate, grad_up, w_gate, w_up)


@swiglu_backward_input.register_fake
def _fake_backward_input(grad_gate: Tensor, grad_up: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    _check_backward_input(grad_gate, grad_up, w_gate, w_up)
    return outputs.input_gradient(grad_gate, w_gate)


def _check_backward_weight(grad_gate: Tensor, grad_up: Tensor, x: Tensor) -> None:
    require(
        "swiglu_backward_weight",
        _matrices_decline(grad_gate=grad_gate, grad_up=grad_up, x=x)
        or shape_declines("grad_up", grad_up, grad_gate.shape)
        or shape_declines("x", x, (grad_gate.shape[0], x.shape[1])),
    )


@torch.library.custom_op("tpcompile_kernels::swiglu_backward_weight", mutates_args=())
def swiglu_backward_weight(grad_gate: Tensor, grad_up: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """grad_gate.T @ x and grad_up.T @ x."""
    _check_backward_weight(grad_gate, grad_up, x)
    return launch_backward_weight(runner_for(x.device), grad_gate, grad_up, x)


@swiglu_backward_weight.register_fake
def _fake_backward_weight(grad_gate: Tensor, grad_up: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    _check_backward_weight(grad_gate, grad_up, x)
    return outputs.weight_gradients(grad_gate, x)
