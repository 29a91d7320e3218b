"""DTensors enter and leave compiled code in any placement, and so do their gradients."""

import dataclasses
import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as unwaited
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel

import tpcompile
from tpcompile.torch_internals import StridedShard

from .checks import QUICK, assert_close, assert_gradients_close, compiled, grid, line, sharded_copy
from .pool import on_ranks

extended = pytest.mark.extended
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
STRIPES = StridedShard(0, split_factor=2)
REDUCTIONS = ("sum", "avg", "max", "min", "product")
ON_A_LINE = [[p] for p in (Shard(0), Shard(1), Shard(2), Replicate(), STRIPES, *map(Partial, REDUCTIONS))]
ON_A_GRID = [
    [STRIPES, Shard(0)],
    [Partial(), Shard(2)],
    [Shard(0), Shard(0)],
    [Shard(2), Shard(1)],
    [Replicate(), Shard(0)],
    [Partial(), Partial()],
]
SHAPE = (7, 1, 5)  # uneven on every dimension, and with an empty shard on one


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block())

    def forward(self, x):
        return self.blocks(x.sin())


def placed(x, mesh, placements):
    """`x` as a DTensor, of which no rank holds the value where it is pending."""
    local, steps = x, list(zip(placements, mesh.get_coordinate(), strict=True))
    for placement, place in steps[::-1] if STRIPES in placements else steps:  # on a grid, stripes cut last
        if isinstance(placement, Shard | StridedShard):
            stripes = local.chunk(2) if placement == STRIPES and mesh.ndim == 1 else [local]
            dim = placement.dim
            local = torch.cat([x.tensor_split([-(-x.shape[dim] // 2)], dim)[place] for x in stripes], dim)
    for placement, place in steps:
        if placement.is_partial():
            terms = {
                "sum": (local - 1, torch.ones_like(local)),
                "avg": (local - 1, local + 1),
                "max": (torch.where(local > 0, local, local - 1), torch.where(local > 0, local - 1, local)),
                "min": (torch.where(local > 0, local, local + 1), torch.where(local > 0, local + 1, local)),
                "product": (local / 2, torch.full_like(local, 2)),
            }
            local = terms[placement.reduce_op][place]
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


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
    check_input(line(), placements, way)


@pytest.mark.parametrize("placements, way", cases(ON_A_GRID, WAYS[:3], ()))
@on_ranks(4)
def test_inputs_on_a_grid(placements, way):
    check_input(grid(), placements, way)


def check_gradients(mesh, spec, all_placements, compile_it):
    def function(x):
        return tpcompile.shard(x.sin(), mesh, spec), tpcompile.shard(x.exp(), mesh, spec)

    run, gradient = compiled(function) if compile_it else function, torch.randn(SHAPE)
    for placements in all_placements:
        x = torch.randn(SHAPE, requires_grad=True)
        used, _ = run(x)
        used.backward(placed(gradient, mesh, placements))
        assert_close(x.grad, x.cos() * gradient, f"with a gradient in {placements}")


@pytest.mark.parametrize("compile_it", [True, False])
@pytest.mark.parametrize(
    "spec",
    [("tp", None, None), *(pytest.param((None, axis, None), marks=extended) for axis in ("tp", None))],
    ids=str,
)
@on_ranks(2)
def test_an_output_takes_a_gradient_in_any_placement_or_none(spec, compile_it):
    check_gradients(line(), spec, ON_A_LINE, compile_it)


@extended
@pytest.mark.parametrize("compile_it", [True, False])
@pytest.mark.parametrize("spec", [(("tp", "dp"), None, None), ("dp", None, "tp")], ids=str)
@on_ranks(4)
def test_gradients_on_a_grid(spec, compile_it):
    check_gradients(grid(), spec, ON_A_GRID, compile_it)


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
        assert_close(run(Batch({"x": [placed(x, line(), [Shard(0)])]})), reference(Batch({"x": [x]})))


def late(collective):
    """On the first rank, the result is still on its way for a while."""
    time.sleep(0.2 * dist.get_rank())
    return collective()


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=extended)])
@pytest.mark.parametrize("as_dtensor", [False, pytest.param(True, marks=extended)])
@on_ranks(2)
def test_an_unwaited_collective_is_waited_for(as_dtensor, codegen):
    def unfinished(x):
        if as_dtensor:
            pending = placed(x, line(), [Partial()])
            return late(functools.partial(pending.redistribute, placements=[Replicate()], async_op=True))
        return late(functools.partial(unwaited.all_reduce, x / 2, "sum", line()))

    reference = Block()
    model = sharded_copy(
        reference, {"up": "colwise", "down": RowwiseParallel(use_local_output=not as_dtensor)}
    )
    run = compiled(model, codegen=codegen)
    # A graph that was compiled for a finished tensor comes first, and then one that has just been compiled.
    for is_late in (False, True, True, False):
        x, gradient = torch.randn(2, *SHAPE)
        finished = (
            functools.partial(placed, mesh=line(), placements=[Replicate()]) if as_dtensor else torch.clone
        )
        got, want = run((unfinished if is_late else finished)(x)), reference(x)
        got.backward((unfinished if is_late else finished)(gradient))
        want.backward(gradient)
        assert_close(got, want)
        assert_gradients_close(model, reference)
