"""The head and its loss as tuning, benchmarks and offline compiles run them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..precision import widened
from ..runtime import Runner
from ..workload import Workload
from .backward import launch_backward
from .forward import launch_forward
from .forward_backward import launch_forward_backward


@dataclass(frozen=True, kw_only=True)
class HeadLossWorkload(Workload):
    """Its inputs are the targets, x, the weight and any bias. Its result is each token's loss."""

    name = "head_loss"

    tokens: int
    width: int
    vocabulary: int
    softcap: float = 0.0
    bias: bool = False

    def inputs(self, device: torch.device) -> list[Tensor]:
        shapes = [(self.tokens, self.width), (self.vocabulary, self.width), *[(self.vocabulary,)] * self.bias]
        floats = [torch.randn(shape, dtype=self.torch_dtype, device=device) for shape in shapes]
        floats[1] *= self.width**-0.5
        target = torch.randint(max(1, self.vocabulary), (self.tokens,), device=device)
        return [target, *(tensor.requires_grad_(self.training) for tensor in floats)]

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        target, *operands = inputs
        logits = widened(functional.linear(*operands))
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return (functional.cross_entropy(logits, target.long(), reduction="none"),)

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        target, x, weight = inputs[:3]
        bias = inputs[3] if self.bias else None
        peak, total, picked, _ = launch_forward(runner, x, weight, bias, target, self.softcap)
        lse = peak + total.log()
        if not self.training:
            return (lse - picked,)
        gradients = launch_backward(
            runner, x, weight, bias, target, lse, grads[0], -grads[0], None, self.softcap, needs_weight=True
        )
        return (lse - picked, *gradients[: 2 + self.bias])

    @property
    def flops(self) -> int:
        return (6 if self.training else 2) * self.tokens * self.width * self.vocabulary

    @property
    def moved_bytes(self) -> int:
        elements = (self.tokens + self.vocabulary) * self.width + self.bias * self.vocabulary
        return (3 if self.training else 1) * elements * self.torch_dtype.itemsize


@dataclass(frozen=True, kw_only=True)
class MeanLossWorkload(HeadLossWorkload):
    """Its result is the mean over the tokens, so forward knows the gradients up to a scalar."""

    name = "mean_loss"

    training: bool = True

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (super().plain(*inputs)[0].mean(),)

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        target, x, weight = inputs[:3]
        bias = inputs[3] if self.bias else None
        per_token = torch.full_like(target, 1 / self.tokens, dtype=torch.float32)
        scales = per_token, -per_token, torch.zeros_like(per_token)
        peak, total, picked, _, *gradients = launch_forward_backward(
            runner, x, weight, bias, target, target, scales, self.softcap, needs_weight=True
        )
        loss = (peak + total.log() - picked).mean()
        return loss, *(each.mul_(grads[0]) for each in gradients[: 2 + self.bias])
