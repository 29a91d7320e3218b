"""Allocates results, all contiguous. The launchers and the fakes call these, so they agree."""

from collections.abc import Sequence

from torch import Tensor


def projections(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[0])) for weight in weights]


def input_gradient(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    return grads[0].new_empty((grads[0].shape[0], weights[0].shape[1]))


def weight_gradients(grads: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    return [x.new_empty((grad.shape[1], x.shape[1])) for grad in grads]
