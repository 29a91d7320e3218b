"""The MLP ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs."""

import torch
from torch import Tensor

from tpcompile_kernels.mlp import outputs
from tpcompile_kernels.mlp.activation import ACTIVATIONS
from tpcompile_kernels.precision import widened
from tpcompile_kernels.projection.twins import project


def mlp_forward_twin(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    activation: str,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, saved_gate, saved_up = outputs.forward_outputs(x, w_gate, w_up is not None, save)
    gate = project(x, w_gate, b_gate)
    value = ACTIVATIONS[activation](gate)
    if save:
        saved_gate.copy_(gate)
    if w_up is not None:
        up = project(x, w_up, b_up)
        value = value * up
        if save:
            saved_up.copy_(up)
    return hidden.copy_(value), saved_gate, saved_up


def _through_activation(grad: Tensor, gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, gate)
    return torch.ops.aten.gelu_backward(grad, gate, approximate="none" if activation == "gelu" else "tanh")


def mlp_backward_twin(
    grad_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad_gate, grad_up, hidden = outputs.backward_outputs(gate, up is not None)
    grad, value = widened(grad_out) @ widened(w_down), ACTIVATIONS[activation](widened(gate))
    if up is not None:
        grad_up.copy_(grad * value)
        grad, value = grad * up, value * up
    return grad_gate.copy_(_through_activation(grad, widened(gate), activation)), grad_up, hidden.copy_(value)
