"""Small models for `tpcompile explain`, which reads them as `explain_models.py:name`."""

import torch
from torch import nn

import tpcompile
from tpcompile.tools.demo.model import LanguageModel


class Block(nn.Module):
    def __init__(self, width=32, hidden=64, act=nn.GELU):
        super().__init__()
        self.norm, self.act = nn.RMSNorm(width), act()
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(self.norm(x))))


class Tower(nn.Module):
    def __init__(self, depth=1, width=32, hidden=64):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, hidden) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def deep():
    return Tower(13)


def vast():
    return Tower(1, 2**16, 2**18)


class Counted(Tower):
    def forward(self, x):
        for i in range(13):
            x = self.layers[i](x)
        return x.sum()


def counted():
    return Counted(13)


class Spectral(Block):
    def forward(self, x):
        return self.down(torch.fft.fft(self.up(x)).real)


class Broken(Block):
    def forward(self, x):
        hidden = self.up(x)
        torch._dynamo.graph_break()
        return self.down(hidden)


class Branching(Block):
    def forward(self, x):
        return self.up(x) if x.sum() > 0 else x


def marked(mesh, batch, length):
    class Marked(Block):
        def forward(self, x):
            return self.down(self.act(tpcompile.mark_sharding(self.up(x), mesh, (None, "tp", None))))

    return Marked(), torch.randn(batch, length, 32), {}


def failing():
    raise ValueError("no such layer\nand a second line")


def needy(config):
    return Block()


def not_a_model():
    return "a model"


def deep_and_wide():
    """Each layer has buckets of its own."""
    return Tower(13, 256, 1024)


def deep_and_narrow():
    """Several layers share a bucket."""
    return Tower(13, 128, 384)


def attending(batch, length):
    return LanguageModel(64, 1, 1, 32, 64), torch.randint(64, (batch, length + 1))


def with_own_roles(mesh):
    return tpcompile.parallelize(Tower(), mesh, fully_shard="dp")
