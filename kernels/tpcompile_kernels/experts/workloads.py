"""The uses of the experts' ops that are tuned, timed and compiled offline."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime import Runner
from ..workload import Workload
from .activation import Activation
from .backward import launch_backward
from .forward import launch_forward
from .outer import launch_outer
from .packing import gate_and_up, hidden_width


@dataclass(frozen=True, kw_only=True)
class ExpertsWorkload(Workload):
    """Its inputs are x, the chosen experts, their scores, the weights (in, up if `separate`, out) and biases.

    Tokens choose at random. Any biases are b_in and b_out.
    """

    name = "experts"
    has_a_rival = False  # without the kernels, a graph loops over the experts on the host

    tokens: int
    choices: int
    experts: int
    width: int
    hidden: int
    packing: str = "halves"
    separate: bool = False  # whether the halves are two weights
    function: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0
    bias: bool = False
    transposed: bool = False

    @property
    def _activation(self) -> Activation:
        return Activation(self.function, self.alpha, self.limit, self.shift)

    @property
    def _columns(self) -> int:
        return hidden_width(self.hidden, self.packing)

    def _chosen(self) -> Tensor:
        """Always the same."""
        generator = torch.Generator().manual_seed(0)
        liking = torch.rand(self.tokens, self.experts, generator=generator, device="cpu")
        best = liking.topk(min(self.choices, self.experts)).indices
        # A rank may have fewer experts than a token has choices.
        return best[:, torch.arange(self.choices, device="cpu") % self.experts]

    def inputs(self, device: torch.device) -> list[Tensor]:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.torch_dtype, device=device)

        def weight(features: int, depth: int) -> Tensor:
            if self.transposed:
                return random(self.experts, depth, features).div_(depth**0.5).mT
            return random(self.experts, features, depth).div_(depth**0.5)

        first = [self.hidden] * 2 if self.separate else [self._columns]
        x, *others = (
            tensor.requires_grad_(self.training)
            for tensor in (
                random(self.tokens, self.width),
                random(self.tokens, self.choices).softmax(1),
                *(weight(features, self.width) for features in first),
                weight(self.width, self.hidden),
                *(random(self.experts, size) for size in (self._columns, self.width) if self.bias),
            )
        )
        return [x, self._chosen().to(device), *others]

    def _unpack(self, layers: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, Tensor | None, Tensor | None]:
        """The first weights, w_out, b_in and b_out."""
        count = 1 + self.separate
        b_in, b_out = layers[count + 1 :] if self.bias else (None, None)
        return [*layers[:count]], layers[count], b_in, b_out

    def _sort(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's expert and slot, and the offsets."""
        experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(self.experts, device=chosen.device)
        return experts, order, torch.searchsorted(experts, every, right=True, out_int32=True)

    def _grouped(self, rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        if rows.dtype == torch.bfloat16 and self.width % 8 == 0 and self.hidden % 8 == 0:
            return functional.grouped_mm(rows, weight.mT, offs=offsets)
        groups = zip(rows.split(self._counts()), weight.unbind(), strict=True)
        return torch.cat([functional.linear(*group) for group in groups])

    @torch.compiler.assume_constant_result
    def _counts(self) -> list[int]:
        """Known on the host, so that the loop over experts can be traced and takes meta tensors."""
        return self._chosen().flatten().bincount(minlength=self.experts).tolist()

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, chosen, scores, *layers = inputs
        first, w_out, b_in, b_out = self._unpack(layers)
        experts, order, offsets = self._sort(chosen)
        gathered = x[order // self.choices]
        parts = [self._grouped(gathered, weight, offsets) for weight in first]
        if b_in is not None:
            parts = [
                part + bias[experts] for part, bias in zip(parts, b_in.chunk(len(parts), 1), strict=True)
            ]
        activated = self._activation(*(parts if self.separate else gate_and_up(parts[0], self.packing)))
        out = self._grouped(activated, w_out, offsets)
        if b_out is not None:
            out = out + b_out[experts]
        by_slot = out[order.argsort()].view(*scores.shape, self.width)
        return [(by_slot * scores[..., None]).sum(1)]

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        x, chosen, scores, *layers = (tensor.detach() for tensor in inputs)
        first, w_out, b_in, b_out = self._unpack(layers)
        _, order, offsets = self._sort(chosen)
        order, formula = order.int(), (self.packing, *self._activation)
        shared = (scores, order, offsets, first[0], first[1] if self.separate else None)
        y, hidden = launch_forward(runner, x, *shared, b_in, w_out, b_out, *formula, self.training)
        if not self.training:
            return [y]
        (grad_y,) = grads
        grad_x, grad_scores, grad_hidden, weighted = launch_backward(
            runner, grad_y, hidden, *shared, w_out, b_out, *formula
        )
        del hidden

        def outer(rows: Tensor, tokens: Tensor, transposed: bool = False) -> Tensor:
            return launch_outer(runner, rows, tokens, order, offsets, self.choices, transposed)

        # Each gradient is stored as its weight is.
        grad_in, grad_out = (
            outer(grad_hidden, x, self.transposed),
            outer(weighted, grad_y, not self.transposed),
        )
        if self.transposed:
            grad_in, grad_out = grad_in.mT, grad_out.mT
        results = [y, grad_x, grad_scores, *grad_in.chunk(len(first), 1), grad_out]
        if self.bias:
            results.append(outer(grad_hidden, x.new_ones(self.tokens, 1)).squeeze(2))
            results.append(outer(scores.flatten()[order, None], grad_y).squeeze(1))
        return results

    @property
    def flops(self) -> int:
        rows = self.tokens * self.choices
        return (6 if self.training else 2) * rows * self.width * (self._columns + self.hidden)

    @property
    def moved_bytes(self) -> int:
        x, saved = self.tokens * self.width, self.tokens * self.choices * self._columns
        each = (self._columns + self.hidden) * self.width + self.bias * (self._columns + self.width)
        busy = sum(count > 0 for count in self._counts())
        # Training also writes and reads what it saves, reads x and the weights again, and moves gradients.
        elements = (
            5 * x + (2 * busy + self.experts) * each + 2 * saved if self.training else 2 * x + busy * each
        )
        return elements * self.torch_dtype.itemsize
