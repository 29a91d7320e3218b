"""A model's inputs and outputs keep the class of the container that holds their DTensors."""

from collections import OrderedDict, defaultdict

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel

import tpcompile
from tests.support.checks import assert_close, compiled, sharded_copy, tp_mesh
from tests.support.pool import extended, on_ranks


class Batch(dict):
    def __init__(self, x, scale):
        super().__init__()
        self["x"], self.scale = x, scale


# Each is made from a tensor, and has a way to be read that a plain dict lacks.
KINDS = {
    "subclass": (lambda x: Batch(x, 3), lambda batch: batch["x"] * batch.scale),
    "defaultdict": (lambda x: defaultdict(int, x=x), lambda batch: batch["x"] + batch["missing"]),
    "OrderedDict": (lambda x: OrderedDict(x=x), lambda batch: batch["x"] + isinstance(batch, OrderedDict)),
}


class Passing(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, (self.pack, self.read) = nn.Linear(3, 5), KINDS[kind]

    def forward(self, batch):
        return self.pack(self.layer(self.read(batch)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("compile_it", [False, extended(True)])
@on_ranks(2)
def test_a_dict_keeps_its_class(kind, compile_it):
    reference, x = Passing(kind), torch.randn(4, 3)
    model = sharded_copy(reference, {"layer": ColwiseParallel(use_local_output=False)})
    batch = reference.pack(split := tpcompile.shard(x, tp_mesh(), ("tp", None)))
    with torch.no_grad():
        got, want = (compiled(model) if compile_it else model)(batch), reference(reference.pack(x))
    assert type(got) is type(want)
    assert got["x"].placements == (Shard(1),)
    assert_close(got["x"], want["x"])
    assert batch["x"] is split
