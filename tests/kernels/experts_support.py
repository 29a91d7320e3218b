"""The arguments of the experts' ops for a given routing."""

import torch

from tpcompile_kernels.experts import Activation
from tpcompile_kernels.experts.packing import hidden_width

from .support import random_tensor

SWIGLU = Activation()
GPT_OSS = Activation("silu", alpha=1.702, limit=1.5, shift=1.0)  # with a limit that random values reach


class Layer:
    """Expert e gets `counts[e]` random slots. At least `foreign` more go to other ranks, and come last."""

    def __init__(
        self,
        counts,
        foreign=0,
        choices=2,
        width=16,
        out_width=16,
        features=8,
        packing="halves",
        activation=SWIGLU,
        place="cpu",
    ):
        def random(*shape):
            return random_tensor(place, torch.float32, *shape)

        self.total, self.formula = sum(counts), (packing, *activation)
        tokens, columns = -(-(self.total + foreign) // choices), hidden_width(features, packing)
        self.x, self.grad_y, self.scores = (random(tokens, size) for size in (width, out_width, choices))
        self.w_in, self.b_in = random(len(counts), columns, width) / width**0.5, random(len(counts), columns)
        self.w_out, self.b_out = random(len(counts), out_width, features) / 3, random(len(counts), out_width)
        self.order = torch.randperm(tokens * choices, dtype=torch.int32, device=self.x.device)
        self.offsets = self.order.new_tensor(counts).cumsum(0, dtype=torch.int32)

    def _shared(self):
        return self.scores, self.order, self.offsets, self.w_in, None

    def forward_arguments(self, save=True):
        return self.x, *self._shared(), self.b_in, self.w_out, self.b_out, *self.formula, save

    def backward_arguments(self, hidden):
        return self.grad_y, hidden, *self._shared(), self.w_out, self.b_out, *self.formula

    def outer_arguments(self, rows, transposed):
        return rows, self.x, self.order, self.offsets, self.scores.shape[1], transposed
