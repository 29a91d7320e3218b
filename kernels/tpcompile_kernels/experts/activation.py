"""The experts' activations, as a PyTorch function and on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..mlp.activation import ACTIVATIONS, activate

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **ACTIVATIONS,
    "relu": torch.relu,
    "relu_squared": lambda gate: torch.relu(gate).square(),
}


class Activation(NamedTuple):
    """`function(alpha * gate) / alpha`, times `up + shift` if there is an up projection.

    With a `limit`, gate is first clamped from above, and up from both sides. SiLU with an `alpha` is
    `gate * sigmoid(alpha * gate)`.
    """

    function: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = None if up is None else up.clamp(-self.limit, self.limit)
        function = FUNCTIONS[self.function]
        value = function(gate) if self.alpha == 1 else function(self.alpha * gate) / self.alpha
        return value if up is None else value * (up + self.shift if self.shift else up)

    def arguments(self) -> dict[str, Any]:
        """For a kernel, which passes them on to `activate_with_slopes`."""
        return {"FUNCTION": self.function, "ALPHA": self.alpha, "LIMIT": self.limit, "SHIFT": self.shift}


@triton.jit
def _function_and_slope(gate: tl.tensor, FUNCTION: tl.constexpr) -> tl.tuple:
    # Here and in the clamps, `where` keeps a NaN that `maximum` would drop.
    if FUNCTION == "relu":
        value, slope = tl.where(gate < 0, 0.0, gate), tl.where(gate > 0, 1.0, 0.0)
    elif FUNCTION == "relu_squared":
        positive = tl.where(gate < 0, 0.0, gate)
        value, slope = positive * positive, 2 * positive
    else:
        value, slope = activate(gate, FUNCTION)
    return value, slope


@triton.jit
def activate_with_slopes(
    hidden: tl.tuple, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tuple:
    """The activation of `hidden`, which is (gate,) or (gate, up), and its derivatives by each of them."""
    gate = hidden[0]
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
    value, slope = _function_and_slope(gate * ALPHA, FUNCTION)
    value *= 1 / ALPHA
    if LIMIT is not None:
        slope = tl.where(hidden[0] >= LIMIT, 0.0, slope)  # at the limit too, as in torch 2.14
    if len(hidden) == 1:
        slopes: tl.tuple = (slope,)
    else:
        up, up_slope = hidden[1], value
        if LIMIT is not None:
            up_slope = tl.where(tl.abs(up) >= LIMIT, 0.0, value)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        if SHIFT != 0:
            up += SHIFT
        value, slopes = value * up, (slope * up, up_slope)
    return value, slopes
