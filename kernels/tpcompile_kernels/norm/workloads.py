"""The norms as tuning, benchmarks and offline compiles run them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime import Runner
from ..workload import Workload
from .backward import launch_backward
from .forward import launch_forward

_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class NormWorkload(Workload):
    """Its inputs are x, the residual if there is one, the weight, and LayerNorm's bias."""

    name = "norm"

    tokens: int
    width: int
    centered: bool = False
    residual: bool = True

    def inputs(self, device: torch.device) -> list[Tensor]:
        matrices = [(self.tokens, self.width)] * (1 + self.residual)
        return [
            torch.randn(shape, dtype=self.torch_dtype, device=device, requires_grad=self.training)
            for shape in (*matrices, *[(self.width,)] * (1 + self.centered))
        ]

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        summed = inputs[0] + inputs[1] if self.residual else inputs[0]
        if self.centered:
            normed = functional.layer_norm(summed, [self.width], inputs[-2], inputs[-1], _EPS)
        else:
            normed = functional.rms_norm(summed, [self.width], inputs[-1], _EPS)
        return (normed, summed) if self.residual else (normed,)

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        x, residual = inputs[0], inputs[1] if self.residual else None
        weight, bias = (inputs[-2], inputs[-1]) if self.centered else (inputs[-1], None)
        normed, summed, mean, rstd = launch_forward(
            runner, x, residual, weight, bias, _EPS, self.centered, 0.0, x.dtype
        )
        results = [normed, summed] if self.residual else [normed]
        if not self.training:
            return results
        grad_summed, saved = (grads[1], summed) if self.residual else (None, x)
        grad, *parameters = launch_backward(
            runner, grads[0], grad_summed, saved, weight, mean, rstd, self.centered, 0.0, self.centered
        )
        rounded = [total.to(x.dtype) for total in parameters[: 1 + self.centered]]
        return [*results, *[grad] * (1 + self.residual), *rounded]

    @property
    def flops(self) -> int:
        return 0

    @property
    def moved_bytes(self) -> int:
        matrices = 2 + 2 * self.residual + self.training * (3 + self.residual)
        vectors = 1 + self.centered + self.training * (2 + self.centered)
        return (matrices * self.tokens + vectors) * self.width * self.torch_dtype.itemsize
