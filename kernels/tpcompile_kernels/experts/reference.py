"""The experts' ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs.

Where a kernel leaves garbage, in the rows past the last offset, they give zeros.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..precision import widened
from ..projection.reference import project
from .activation import Activation
from .backward import backward_outputs
from .forward import forward_outputs
from .outer import outer_output
from .packing import gate_and_up


def _groups(order: Tensor, offsets: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """Each expert, with its rows and their slots."""
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        yield expert, slice(start, end), order[start:end].long()


def _joined(w_in: Tensor, w_up: Tensor | None, expert: int) -> Tensor:
    return w_in[expert] if w_up is None else torch.cat([w_in[expert], w_up[expert]])


def _bias_of(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]


def experts_forward_reference(
    x: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    b_in: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
    function: str,
    alpha: float,
    limit: float | None,
    shift: float,
    save: bool,
) -> tuple[Tensor, Tensor]:
    y, saved = (result.zero_() for result in forward_outputs(x, order, w_out, packing, save))
    activation, total = Activation(function, alpha, limit, shift), widened(y)
    for expert, rows, slots in _groups(order, offsets):
        tokens = slots // scores.shape[1]
        hidden = project(x[tokens], _joined(w_in, w_up, expert), _bias_of(b_in, expert))
        if save:
            saved[rows] = hidden
        out = project(activation(*gate_and_up(hidden, packing)), w_out[expert], _bias_of(b_out, expert))
        total.index_add_(0, tokens, scores.flatten()[slots, None] * out)
    return y.copy_(total), saved


def experts_backward_reference(
    grad_y: Tensor,
    hidden: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
    function: str,
    alpha: float,
    limit: float | None,
    shift: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = backward_outputs(grad_y, hidden, scores, w_in, w_out)
    grad_x, grad_scores, grad_hidden, weighted = (result.zero_() for result in results)
    activation, total = Activation(function, alpha, limit, shift), widened(grad_x)
    for expert, rows, slots in _groups(order, offsets):
        tokens, score = slots // scores.shape[1], scores.flatten()[slots, None]
        grad_out = widened(grad_y[tokens])
        value, pull_back, *_ = torch.func.vjp(
            lambda x: activation(*gate_and_up(x, packing)), widened(hidden[rows])
        )
        out = project(value, w_out[expert], _bias_of(b_out, expert))
        grad_scores.view(-1)[slots] = (grad_out * out).sum(1).to(scores.dtype)
        (grad,) = pull_back(score * grad_out @ widened(w_out[expert]))
        grad_hidden[rows], weighted[rows] = grad, score * value
        total.index_add_(0, tokens, grad @ widened(_joined(w_in, w_up, expert)))
    return grad_x.copy_(total), grad_scores, grad_hidden, weighted


def experts_outer_reference(
    rows: Tensor, tokens: Tensor, order: Tensor, offsets: Tensor, choices: int, transposed: bool
) -> Tensor:
    result = outer_output(rows, tokens, offsets, transposed)
    for expert, own, slots in _groups(order, offsets):
        product = widened(rows[own]).T @ widened(tokens[slots // choices])
        result[expert] = product.T if transposed else product
    return result
