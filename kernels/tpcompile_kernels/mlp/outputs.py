"""Allocates results, all contiguous. The launchers and the fakes call these, so they agree."""

from torch import Tensor


def forward_outputs(x: Tensor, w_gate: Tensor, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    shape = (x.shape[0], w_gate.shape[0])
    saved_shape = shape if save else (0,)
    return x.new_empty(shape), x.new_empty(saved_shape), x.new_empty(saved_shape)


def activation_gradients(gate: Tensor) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), gate.new_empty(gate.shape)


def input_gradient(grad_gate: Tensor, w_gate: Tensor) -> Tensor:
    return grad_gate.new_empty((grad_gate.shape[0], w_gate.shape[1]))


def weight_gradients(grad_gate: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    shape = (grad_gate.shape[1], x.shape[1])
    return x.new_empty(shape), x.new_empty(shape)
