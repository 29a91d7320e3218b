"""Allocates results, all contiguous. The launchers and the fakes call these, so they agree."""

from torch import Tensor


def forward_outputs(x: Tensor, w_gate: Tensor, gated: bool, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    """hidden, gate and up."""
    shape = (x.shape[0], w_gate.shape[0])
    return (
        x.new_empty(shape),
        x.new_empty(shape if save else (0,)),
        x.new_empty(shape if save and gated else (0,)),
    )


def backward_outputs(gate: Tensor, gated: bool) -> tuple[Tensor, Tensor, Tensor]:
    """grad_gate, grad_up and hidden."""
    return (
        gate.new_empty(gate.shape),
        gate.new_empty(gate.shape if gated else (0,)),
        gate.new_empty(gate.shape),
    )
