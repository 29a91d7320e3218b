"""Linear layers as the workloads store them, and as their baselines join them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def random_layers(
    shapes: Sequence[tuple[int, int]], bias: bool, transposed: bool, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """A weight of each `[N, K]`, stored as `[K, N]` if `transposed`, and then their biases if any."""
    weights = [torch.randn(n, k, dtype=dtype, device=device) / max(k, 1) ** 0.5 for n, k in shapes]
    if transposed:
        weights = [weight.T.contiguous().T for weight in weights]
    return weights + [torch.randn(n, dtype=dtype, device=device) for n, _ in shapes if bias]


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, *parts: Tensor) -> Tensor:
        ctx.sizes = [part.shape[0] for part in parts]
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split(ctx.sizes)


def joiner() -> Callable[[Sequence[Tensor]], Tensor]:
    """`torch.cat` that copies only the first time, as for a model that stores its layers joined."""

    @functools.lru_cache(maxsize=2)  # the weights and the biases
    def whole(*parts: Tensor) -> Tensor:
        return torch.cat([part.detach() for part in parts])

    return lambda parts: _Joined.apply(whole(*parts), *parts)
