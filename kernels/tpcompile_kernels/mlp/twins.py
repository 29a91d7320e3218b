"""The SwiGLU ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs."""

from torch import Tensor
from torch.nn import functional

from tpcompile_kernels.mlp import outputs
from tpcompile_kernels.precision import widened


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(widened(x), widened(weight), None if bias is None else widened(bias))


def swiglu_forward_twin(
    x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Tensor | None, b_up: Tensor | None, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, saved_gate, saved_up = outputs.forward_outputs(x, w_gate, save)
    gate, up = _project(x, w_gate, b_gate), _project(x, w_up, b_up)
    if save:
        saved_gate.copy_(gate)
        saved_up.copy_(up)
    return hidden.copy_(functional.silu(gate) * up), saved_gate, saved_up


def swiglu_backward_twin(grad_hidden: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = outputs.activation_gradients(gate)
    grad_hidden, gate, up = widened(grad_hidden), widened(gate), widened(up)
    slope = gate.sigmoid() * (1 + gate * (-gate).sigmoid())
    return grad_gate.copy_(grad_hidden * up * slope), grad_up.copy_(grad_hidden * functional.silu(gate))


def swiglu_backward_input_twin(grad_gate: Tensor, grad_up: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    total = widened(grad_gate) @ widened(w_gate) + widened(grad_up) @ widened(w_up)
    return outputs.input_gradient(grad_gate, w_gate).copy_(total)


def swiglu_backward_weight_twin(grad_gate: Tensor, grad_up: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    grad_w_gate, grad_w_up = outputs.weight_gradients(grad_gate, x)
    x = widened(x)
    return grad_w_gate.copy_(widened(grad_gate).T @ x), grad_w_up.copy_(widened(grad_up).T @ x)
