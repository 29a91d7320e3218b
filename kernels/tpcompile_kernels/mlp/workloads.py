"""The uses of the MLP ops that are tuned, timed and compiled offline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..projection.backward import launch_backward_input, launch_backward_weight
from ..projection.workloads import joiner, random_layers
from ..runtime import Runner
from ..workload import Forward, Workload
from .activation import ACTIVATIONS
from .backward import launch_backward
from .forward import launch_forward


@dataclass(frozen=True, kw_only=True)
class MlpWorkload(Workload):
    """A whole MLP. Its inputs are x, the weights (gate, up if `gated`, down), and their biases if any."""

    name = "mlp"

    tokens: int
    width: int
    hidden: int
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    transposed: bool = False

    def inputs(self, device: torch.device) -> list[Tensor]:
        dtype = self.torch_dtype
        shapes = [(self.hidden, self.width)] * (1 + self.gated) + [(self.width, self.hidden)]
        x = torch.randn(self.tokens, self.width, dtype=dtype, device=device)
        layers = random_layers(shapes, self.bias, self.transposed, dtype, device)
        return [tensor.requires_grad_(self.training) for tensor in (x, *layers)]

    def _unpack(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
        end = 3 + self.gated
        return inputs[0], [*inputs[1:end]], [*inputs[end:]] if self.bias else [None] * (end - 1)

    def _down(self, projected: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        hidden = ACTIVATIONS[self.activation](projected[0])
        return [functional.linear(hidden * projected[1] if self.gated else hidden, weight, bias)]

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, (*weights, w_down), (*biases, b_down) = self._unpack(inputs)
        projected = [functional.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        return self._down(projected, w_down, b_down)

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        x, (*weights, w_down), (*biases, b_down) = self._unpack([tensor.detach() for tensor in inputs])
        w_up, b_up = (weights[1], biases[1]) if self.gated else (None, None)
        hidden, gate, up = launch_forward(
            runner, x, weights[0], w_up, biases[0], b_up, self.activation, self.training
        )
        out = functional.linear(hidden, w_down, b_down)
        if not self.training:
            return [out]
        del hidden
        (grad_out,) = grads
        *inner, hidden = launch_backward(
            runner, grad_out, w_down, gate, up if self.gated else None, self.activation
        )
        grad_down = grad_out.T @ hidden
        del hidden, gate, up
        if self.gated:
            first = [launch_backward_input(runner, inner, weights), *launch_backward_weight(runner, inner, x)]
        else:
            inner = inner[:1]
            first = [inner[0] @ weights[0], inner[0].T @ x]
        return [out, *first, grad_down, *(grad.sum(0) for grad in (*inner, grad_out) if self.bias)]

    def baselines(self) -> Mapping[str, Forward]:
        if not self.gated:
            return {}
        join = joiner()

        @torch.compile(dynamic=False)
        def two_products(
            x: Tensor, weight: Tensor, bias: Tensor | None, w_down: Tensor, b_down: Tensor | None
        ) -> list[Tensor]:
            return self._down(functional.linear(x, weight, bias).chunk(2, 1), w_down, b_down)

        def joined(*inputs: Tensor) -> Sequence[Tensor]:
            x, weights, biases = self._unpack(inputs)
            bias = join(inputs[4:6]) if self.bias else None
            return two_products(x, join(weights[:2]), bias, weights[2], biases[2])

        return {"inductor, joined weights": joined}

    @property
    def flops(self) -> int:
        return (6 if self.training else 2) * self.tokens * self.width * self.hidden * (2 + self.gated)

    @property
    def moved_bytes(self) -> int:
        inner, x = self.hidden * (1 + self.gated), self.tokens * self.width
        parameters = (inner + self.hidden) * self.width + self.bias * (inner + self.width)
        # Training also writes and reads what it saves, reads x and the weights again, and moves gradients.
        elements = 5 * x + 3 * parameters + 2 * self.tokens * inner if self.training else 2 * x + parameters
        return elements * self.torch_dtype.itemsize
