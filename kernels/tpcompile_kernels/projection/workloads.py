"""The uses of the projection ops that are tuned, timed and compiled offline."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..precision import widened
from ..runtime import Runner
from ..workload import Forward, Workload
from .backward import launch_backward_input, launch_backward_weight
from .forward import launch_qkv
from .reference import partners, rope
from .rotary import rotary_of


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


def _unrotate(
    grads: Sequence[Tensor], cos: Tensor, sin: Tensor, head_size: int, interleaved: bool
) -> list[Tensor]:
    back = partners(sin, interleaved)
    return [rope(widened(grad), cos, back, head_size, interleaved).to(grad.dtype) for grad in grads]


@functools.cache
def _compiled_unrotate() -> Callable[..., list[Tensor]]:
    return torch.compile(_unrotate, dynamic=False)


@dataclass(frozen=True, kw_only=True)
class QkvWorkload(Workload):
    """Its inputs are x, the weights, the biases if any, and cos and sin if it rotates."""

    name = "qkv"

    tokens: int
    width: int
    features: tuple[int, ...]
    bias: bool = False
    rotated: int = 0
    head_size: int = 0
    rotary_size: int = 0  # 0 stands for the whole head
    interleaved: bool = False
    transposed: bool = False

    def inputs(self, device: torch.device) -> list[Tensor]:
        dtype, shapes = self.torch_dtype, [(size, self.width) for size in self.features]
        x = torch.randn(self.tokens, self.width, dtype=dtype, device=device)
        learned = [x, *random_layers(shapes, self.bias, self.transposed, dtype, device)]
        tables = []
        if self.rotated:
            angles = 2 * torch.pi * torch.rand(self.tokens, self._table_width // 2, device=device)
            pairs = (angles.cos(), angles.cos()), (-angles.sin(), angles.sin())
            tables = [torch.stack(pair, 2 if self.interleaved else 1).flatten(1).to(dtype) for pair in pairs]
        return [tensor.requires_grad_(self.training) for tensor in learned] + tables

    @property
    def _table_width(self) -> int:
        return (self.rotary_size or self.head_size) if self.rotated else 0

    def _unpack(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]:
        count = len(self.features)
        end = 1 + count * (1 + self.bias)
        return inputs[0], [*inputs[1 : 1 + count]], [*inputs[1 + count : end]], [*inputs[end:]]

    def _rotate(self, results: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
        return [
            rope(y, tables[0], tables[1], self.head_size, self.interleaved) if index < self.rotated else y
            for index, y in enumerate(results)
        ]

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weights, biases, tables = self._unpack(inputs)
        results = [functional.linear(x, w, biases[i] if biases else None) for i, w in enumerate(weights)]
        return self._rotate(results, tables)

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        x, weights, biases, tables = self._unpack([tensor.detach() for tensor in inputs])
        cos, sin = tables or (None, None)
        rotary = rotary_of(cos, sin, self.rotated, self.head_size, self.interleaved)
        results = launch_qkv(runner, x, weights, biases or [None] * len(weights), rotary)
        if not self.training:
            return results
        if self.rotated:
            unrotate = _compiled_unrotate() if x.is_cuda else _unrotate
            rotated_values = unrotate(
                grads[: self.rotated], tables[0], tables[1], self.head_size, self.interleaved
            )
            grads = [*rotated_values, *grads[self.rotated :]]
        return [
            *results,
            launch_backward_input(runner, grads, weights),
            *launch_backward_weight(runner, grads, x),
            *(grad.sum(0) for grad in grads if self.bias),
        ]

    def baselines(self) -> Mapping[str, Forward]:
        if len(self.features) == 1:
            return {}
        join = joiner()

        @torch.compile(dynamic=False)
        def one_product(x: Tensor, weight: Tensor, bias: Tensor | None, tables: list[Tensor]) -> list[Tensor]:
            return self._rotate(functional.linear(x, weight, bias).split(list(self.features), 1), tables)

        def joined(*inputs: Tensor) -> Sequence[Tensor]:
            x, weights, biases, tables = self._unpack(inputs)
            return one_product(x, join(weights), join(biases) if biases else None, tables)

        return {"inductor, joined weights": joined}

    @property
    def flops(self) -> int:
        return (6 if self.training else 2) * self.tokens * self.width * sum(self.features)

    @property
    def moved_bytes(self) -> int:
        features = sum(self.features)
        parameters, x = features * (self.width + self.bias), self.tokens * self.width
        forward = x + parameters + self.tokens * (features + 2 * self._table_width)
        # Backward reads as much as forward touches, and writes the gradients.
        return (2 * forward + x + parameters if self.training else forward) * self.torch_dtype.itemsize


@dataclass(frozen=True, kw_only=True)
class SkinnyWorkload(Workload):
    """Its inputs are x, the weight and the bias if any."""

    name = "skinny"

    tokens: int
    width: int
    features: int
    bias: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        if self.training:
            raise ValueError("a skinny projection has no backward: use QkvWorkload to train one")

    def inputs(self, device: torch.device) -> list[Tensor]:
        dtype, shapes = self.torch_dtype, [(self.features, self.width)]
        x = torch.randn(self.tokens, self.width, dtype=dtype, device=device)
        return [x, *random_layers(shapes, self.bias, self.transposed, dtype, device)]

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [functional.linear(*inputs)]

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        return launch_qkv(runner, inputs[0], [inputs[1]], [inputs[2] if self.bias else None])

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.width * self.features

    @property
    def moved_bytes(self) -> int:
        elements = self.tokens * (self.width + self.features) + self.features * (self.width + self.bias)
        return elements * self.torch_dtype.itemsize
