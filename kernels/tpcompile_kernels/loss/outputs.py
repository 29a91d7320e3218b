"""Allocates results, all contiguous. Launchers, fakes and references share these, so they agree."""

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min  # stands in for a peak of -inf, which cannot be subtracted


def empty_statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    peak, total, picked, logit_sum = (x.new_empty(x.shape[:1], dtype=torch.float32) for _ in range(4))
    return peak, total, picked, logit_sum


def gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, needs_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad_weight = weight.new_empty(weight.shape if needs_weight else (0,))
    grad_bias = x.new_empty((0,)) if bias is None or not needs_weight else bias.new_empty(bias.shape)
    return x.new_empty(x.shape), grad_weight, grad_bias


def statistics_and_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, needs_weight: bool
) -> tuple[Tensor, ...]:
    return *empty_statistics(x), *gradients(x, weight, bias, needs_weight)
