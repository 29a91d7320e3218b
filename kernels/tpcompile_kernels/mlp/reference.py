"""The MLP ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs."""

import torch
from torch import Tensor

from ..precision import widened
from ..projection.reference import project
from .activation import ACTIVATIONS
from .backward import backward_outputs
from .forward import forward_outputs


def activate(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """The epilogue of `mlp_forward`."""
    value = ACTIVATIONS[activation](widened(gate))
    return value if up is None else value * up


def mlp_forward_reference(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    activation: str,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, saved_gate, saved_up = forward_outputs(x, w_gate, w_up, save)
    gate, up = project(x, w_gate, b_gate), None if w_up is None else project(x, w_up, b_up)
    if save:
        saved_gate.copy_(gate)
        if up is not None:
            saved_up.copy_(up)
    return hidden.copy_(activate(gate, up, activation)), saved_gate, saved_up


def _through_activation(grad: Tensor, gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, gate)
    return torch.ops.aten.gelu_backward(grad, gate, approximate="none" if activation == "gelu" else "tanh")


def activation_gradients(
    grad: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The epilogue of `mlp_backward`."""
    grad, gate, value = widened(grad), widened(gate), activate(gate, None, activation)
    if up is None:
        return _through_activation(grad, gate, activation), None, value
    return _through_activation(grad * up, gate, activation), grad * value, value * up


def mlp_backward_reference(
    grad_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    results = backward_outputs(gate, up)
    values = activation_gradients(widened(grad_out) @ widened(w_down), gate, up, activation)
    for result, value in zip(results, values, strict=True):
        if value is not None:
            result.copy_(value)
    return results
