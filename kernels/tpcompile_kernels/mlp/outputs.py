"""Allocates results, all contiguous. The launchers and the fakes call these, so they agree."""

from torch import Tensor


def forward_outputs(
    x: Tensor, w_gate: Tensor, w_up: Tensor | None, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """hidden, gate and up."""
    shape = (x.shape[0], w_gate.shape[0])
    hidden, gate = x.new_empty(shape), x.new_empty(shape if save else (0,))
    return hidden, gate, x.new_empty(shape if save and w_up is not None else (0,))


def backward_outputs(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """grad_gate, grad_up and hidden."""
    shape = gate.shape
    return gate.new_empty(shape), gate.new_empty((0,) if up is None else shape), gate.new_empty(shape)
