"""The MLP ops and their domain. x is [M, K], w_gate and w_up [N, K], and w_down [D, N].

Results that are not saved, or that do not exist without w_up, have shape [0].
"""

from torch import Tensor

from ..domain import shape_declines
from ..projection.ops import bias_declines, linear_declines, matrices_decline
from ..runtime.ops import checked_op
from .activation import ACTIVATIONS
from .backward import backward_outputs, launch_backward
from .forward import forward_outputs, launch_forward


def mlp_declines(x: Tensor, w_gate: Tensor, w_up: Tensor | None) -> str | None:
    """Why `mlp_forward` cannot take these tensors, or None. It adds no guard."""
    if w_up is None:
        return linear_declines(x, {"w_gate": w_gate})
    return linear_declines(x, {"w_gate": w_gate, "w_up": w_up}) or shape_declines("w_up", w_up, w_gate.shape)


def mlp_backward_declines(grad_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor | None) -> str | None:
    """Why `mlp_backward` cannot take these tensors, or None. It adds no guard."""
    saved = {"gate": gate} if up is None else {"gate": gate, "up": up}
    return (
        matrices_decline({"grad_out": grad_out, **saved}, {"w_down": w_down})
        or shape_declines("w_down", w_down, (grad_out.shape[1], gate.shape[1]))
        or shape_declines("gate", gate, (grad_out.shape[0], w_down.shape[1]))
        or (None if up is None else shape_declines("up", up, gate.shape))
    )


def _activation_declines(activation: str) -> str | None:
    if activation not in ACTIVATIONS:
        return f"the activation {activation!r} is not one of {', '.join(ACTIVATIONS)}"
    return None


def _forward_declines(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    activation: str,
) -> str | None:
    return (
        mlp_declines(x, w_gate, w_up)
        or _activation_declines(activation)
        or ("b_up is given without w_up" if w_up is None and b_up is not None else None)
        or bias_declines("b_gate", b_gate, w_gate)
        or bias_declines("b_up", b_up, w_gate)
    )


def _backward_declines(
    grad_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> str | None:
    return mlp_backward_declines(grad_out, w_down, gate, up) or _activation_declines(activation)


mlp_forward = checked_op(_forward_declines, forward_outputs, "mlp_forward")(launch_forward)
mlp_backward = checked_op(_backward_declines, backward_outputs, "mlp_backward")(launch_backward)
