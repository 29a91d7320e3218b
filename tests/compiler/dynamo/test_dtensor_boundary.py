"""DTensors enter compiled code in any placement, and get their gradients."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import tpcompile
from tests.support.checks import (
    QUICK,
    assert_close,
    assert_gradients_close,
    compiled,
    grid,
    sharded_copy,
    tp_mesh,
)
from tests.support.dtensors import ON_A_GRID, ON_A_LINE, SHAPE, Block, placed
from tests.support.pool import on_ranks

extended = pytest.mark.extended
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block())

    def forward(self, x):
        return self.blocks(x.sin())


def value_of(x):
    return tpcompile.shard(x, x.device_mesh, (None,) * x.ndim).to_local() if isinstance(x, DTensor) else x


def check_input(mesh, placements, way):
    reference, x = Model(), torch.randn(SHAPE, requires_grad=True)
    model, given = sharded_copy(reference, PLAN, mesh), placed(x.detach(), mesh, placements).requires_grad_()
    if way == "function":
        got, want = compiled(lambda x: x.sin().sum(0))(given), x.sin().sum(0)
    elif way == "block":
        model.blocks[0].compile(backend="tpcompile", fullgraph=True, options=QUICK)
        got, want = model.blocks[0](given), reference.blocks[0](x)
    else:
        run = model if way == "uncompiled" else compiled(model, codegen=way.partition("model-")[2] or "eager")
        got, want = run(given), reference(x)
    assert_close(got := value_of(got), want)
    for each in (got, want):
        each.square().sum().backward()
    assert_close(value_of(given.grad), x.grad)
    assert_gradients_close(model, reference)


def cases(placements, ways, usual):
    return [
        pytest.param(p, way, id=f"{way}-{p}", marks=() if (way, i) in usual else extended)
        for way in ways
        for i, p in enumerate(placements)
    ]


WAYS = ("model", "block", "function", "uncompiled", "model-inductor")
USUAL = {("model", 4), ("block", 1), ("function", 7), ("uncompiled", 6)}


@pytest.mark.parametrize(
    "placements, way", cases(ON_A_LINE, WAYS[:4], USUAL) + cases(ON_A_LINE[1:6:4], WAYS[4:], ())
)
@on_ranks(2)
def test_inputs_on_a_line(placements, way):
    check_input(tp_mesh(), placements, way)


@pytest.mark.parametrize("placements, way", cases(ON_A_GRID, WAYS[:3], ()))
@on_ranks(4)
def test_inputs_on_a_grid(placements, way):
    check_input(grid(), placements, way)


@dataclasses.dataclass
class Batch:
    parts: dict


class Unpacking(Model):
    def forward(self, batch):
        return super().forward(batch.parts["x"][0])


@extended
@on_ranks(2)
def test_dtensors_inside_containers():
    reference, x = Unpacking(), torch.randn(SHAPE)
    run = compiled(sharded_copy(reference, PLAN))
    with torch.no_grad():
        assert_close(run(Batch({"x": [placed(x, tp_mesh(), [Shard(0)])]})), reference(Batch({"x": [x]})))
