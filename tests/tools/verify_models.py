"""Models for `tpcompile verify`, as `file.py:function`. Some plant a fault in the compiler when built."""

import dataclasses
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn import functional as F

import tpcompile
from tests.support.models import PLAN, Checkpointed, Tower
from tpcompile.blockwise.ops import BLOCKWISE
from tpcompile.rules import attention, pointwise, reductions
from tpcompile.rules.rule import rule

aten = torch.ops.aten


def tower(length=7, **changes):
    model = Tower(**{"depth": 1, "bias": True} | changes)
    return model, model.inputs(3, length), PLAN


def uneven_heads():
    """In chunks, which cut a head, and so need all-to-alls."""
    model, inputs, plan = tower(heads=3, kv_heads=3)
    return model, inputs, plan | {"blocks.*.[qkv].*": [Shard(0)], "blocks.*.out.weight": [Shard(1)]}


def with_dropout():
    return tower(dropout=0.3)


def deep():
    return tower(depth=6)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        hidden = F.relu(self.up(x))
        hidden = hidden - hidden.mean(-1, keepdim=True)
        return self.down(hidden)


def centred(kind=Centred):
    return kind(), torch.randn(2, 6, 16), {"up": "colwise", "down": "rowwise"}


def centred_without_a_plan():
    return centred()[:2]


def ill_fed():
    return Centred(), torch.randn(2, 6, 15)


class WithDropout(Centred):
    def forward(self, x):
        rows = tpcompile.mark_sharding(super().forward(x), self.mesh(), (None, "tp", None))
        return F.dropout(rows, 0.3, self.training).cumsum(-1).sum(1)


def centred_with_dropout(mesh):
    model = WithDropout()
    model.mesh = lambda: mesh
    return model, torch.randn(2, 7, 16), {"up": "colwise", "down": "rowwise"}


def on_shards(mesh):
    class OnShards(Centred):
        def forward(self, x):
            return tpcompile.shard(super().forward(x), mesh, (None, "tp", None))

    model, x, plan = centred(OnShards)
    return model, tpcompile.shard(x, mesh, ("tp", None, None)).requires_grad_(), plan


class Amplifier(Centred):
    """Adds a constant and takes it away again, which leaves little but rounding, and then rounds down."""

    def forward(self, x):
        y = super().forward(x)
        y = ((y + 3e5) - 3e5) - y
        return (y * 1e3).floor() + y.sum() + y.argmax(-1, keepdim=True)


def amplifier():
    return centred(Amplifier)


class Broken(Centred):
    """Its one graph is called three times, and the second call gets no gradient."""

    @torch.compiler.disable(recursive=False)
    def forward(self, x):
        first, second = super().forward(x), super().forward(x * 2)
        return super().forward(first + second.detach())


def several_graphs():
    return centred(Broken)


class TwoFaced(Centred):
    def forward(self, x):
        return super().forward(x) * (1.001 if torch.compiler.is_compiling() else 1)


def two_faced():
    return centred(TwoFaced)


def wrong_forward_rule(kind=Centred):
    """A mean divides by this rank's count."""
    rule(aten.mean.dim)(lambda call: dataclasses.replace(reductions.mergeable(call), local=None))
    return centred(kind)


def wrong_rule_before_an_amplifier():
    return wrong_forward_rule(Amplifier)


def wrong_backward_rule():
    """Only ReLU's gradient has a `where`. The last rank lets a little through it."""

    def leaky(local):
        return local.call.run() + 1e-3 * dist.get_rank() * local.call.operands[2]

    rule(aten.where.self)(lambda call: dataclasses.replace(pointwise.pointwise(call), local=leaky))
    return centred()


class Gated(Centred):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 48)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def wrong_kernel():
    """The gated activation has one wrong element, on the last rank."""
    from tpcompile_kernels.mlp import forward

    launch = forward._launch_unsplit

    def spoilt(*arguments, **shared):
        launch(*arguments, **shared)
        hidden, *_ = arguments[-1]
        hidden[2, 3] += dist.get_rank()

    forward._launch_unsplit = spoilt
    return Gated(), torch.randn(2, 6, 16), {"up": "colwise", "gate": "colwise", "down": "rowwise"}


def dying():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    return centred()


def endless():
    time.sleep(600)


def unplanned(length=12, kind=Tower):
    """With one KV head, context parallelism gathers the keys and runs attention blockwise."""
    model = kind(depth=1, kv_heads=1)
    return model, model.inputs(4, length)


def exchanged_heads():
    model = Tower(depth=1, kv_heads=4)
    return model, model.inputs(4, 12)


def checkpointed():
    return unplanned(kind=Checkpointed)


def wrong_positions():
    """Each rank takes its queries for the first of the sequence."""

    def from_the_start(local):
        named = local.call.named
        return BLOCKWISE(**named | {"spans": [0, named["q"].shape[2]]})

    rule(BLOCKWISE)(lambda call: dataclasses.replace(attention.blockwise(call), local=from_the_start))
    return unplanned()
