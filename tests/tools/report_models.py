"""Models for `tpcompile explain`, as `file.py:function`. Each returns its loss."""

import torch
from torch import nn
from torch.nn import functional as F

from tpcompile.tools.demo.model import LanguageModel


class Gated(nn.Module):
    """It compiles quickly, and its packed weight brings an all-to-all, since it is stored in chunks."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate_up, self.down = nn.Linear(width, 8 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x):
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        return (x + self.down(F.silu(gate) * up)).square().mean()


def gated(batch, length):
    plan = {"gate_up": ("tp/1024x1", None), "down": "rowwise"}
    return Gated(128), torch.randn(batch, length, 128), plan


def _built(batch, length, **sizes):
    return LanguageModel(**sizes), torch.randint(sizes["vocabulary"], (batch, length + 1))


def small(batch, length):
    return _built(batch, length, vocabulary=512, depth=1, heads=4, head_size=16, hidden=192)


def uneven_heads(batch, length):
    return _built(batch, length, vocabulary=131, depth=1, heads=3, head_size=16, hidden=80)


def many_words(batch, length):
    return _built(batch, length, vocabulary=8192, depth=1, heads=2, head_size=16, hidden=64)


def wide(batch, length):
    return _built(batch, length, vocabulary=2048, depth=1, heads=8, head_size=64, hidden=1536)


def deep(batch, length):
    return _built(batch, length, vocabulary=64, depth=4, heads=4, head_size=32, hidden=448)


def very_deep(batch, length):
    return _built(batch, length, vocabulary=64, depth=16, heads=2, head_size=16, hidden=96)
