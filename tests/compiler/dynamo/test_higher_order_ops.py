"""Weights, marks, collectives and random draws inside the bodies of higher-order ops."""

import pytest
import torch
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_same_on_all_ranks,
    assert_trains_alike,
    check_function,
    check_model,
    compiled,
    last_report,
    observed,
    planned,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.pool import extended, on_ranks
from tpcompile.runtime.annotation import Annotation, AxisShard, text_of
from tpcompile.runtime.boundary import from_shards, to_shards
from tpcompile.runtime.mesh import axes_of

PLAN = {"*up": "colwise", "*down": "rowwise"}
FIRST_TWO = {"[01].up": "colwise", "[01].down": "rowwise"}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 13), nn.Linear(13, 8)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Branching(Mlp):
    def forward(self, x):
        return torch.cond(x[0, 0] > 0, lambda x: Mlp.forward(self, x), torch.cos, (x,))


class Looping(Mlp):
    def forward(self, x):
        layer = super().forward
        return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, layer(x)), (torch.tensor(0), x))[1]


def inputs(first=1.0):
    x = torch.randn(5, 8)
    x[0, 0] = first
    return {"x": x.requires_grad_()}


@pytest.mark.parametrize(
    "kind, codegen",
    [
        pytest.param(Branching, "eager", marks=pytest.mark.quick),
        extended(Branching, "inductor"),
        extended(Looping, "eager"),
    ],
)
@on_ranks(2)
def test_a_split_weight_is_gathered_before_the_body_and_reported(kind, codegen):
    run = check_model(kind(), inputs(), PLAN, {"codegen": codegen})
    assert any("gathered inputs" in note.reason for note in last_report().fallbacks)
    assert observed(lambda: train_step(run, inputs(-1.0))) == {"all_gather": planned().total()}


@pytest.mark.extended
@on_ranks(2)
def test_an_uncompiled_branch_reads_a_split_weight():
    model = sharded_copy(reference := Branching(), PLAN)
    assert_trains_alike(model, model, reference, inputs())


@pytest.mark.extended
@on_ranks(2)
def test_flex_attention_reads_a_split_weight_in_its_score():
    class Sloped(Mlp):
        def __init__(self):
            super().__init__()
            self.slopes = nn.Parameter(torch.randn(2))

        def forward(self, x):
            q = super().forward(x).view(1, -1, 2, 4).transpose(1, 2)
            return flex_attention(q, q, q, lambda score, b, h, i, j: score + self.slopes[h] * (i - j))

    model, x = sharded_copy(reference := Sloped(), PLAN | {"slopes": ("tp",)}), torch.randn(5, 8)
    with torch.no_grad():
        assert_close(compiled(model)(x), reference(x))
    assert not last_report().fallbacks


class Region(Mlp):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.down(self.up(x).relu())


class BranchingRegion(Region):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (super().forward(x),))


@pytest.mark.parametrize(
    "kind, codegen",
    [
        pytest.param(Region, "eager", marks=pytest.mark.quick),
        extended(Region, "inductor"),
        extended(BranchingRegion, "eager"),
    ],
)
@on_ranks(2)
def test_compile_regions_are_split_each_by_its_own_plan(kind, codegen):
    model = nn.Sequential(kind(), kind(), Region())
    check_model(model, {"input": inputs()["x"]}, FIRST_TWO, {"codegen": codegen})
    assert planned() == {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 2}
    assert {note.name for note in last_report().declined} >= {"nested_compile_region"}


@pytest.mark.extended
@on_ranks(2)
def test_a_region_is_not_used_again_for_a_layer_that_is_split_otherwise():
    reference = nn.Sequential(BranchingRegion(), BranchingRegion())
    try:
        check_model(reference, {"input": inputs()["x"]}, {"1.up": "colwise", "1.down": "rowwise"})
    except tpcompile.ShardingError as error:  # where Dynamo's own checks miss the inner region's weights
        assert "Split its layers alike" in str(error)


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
def test_a_mark_in_a_body_is_reported(codegen):
    def function(m, x):
        return torch.cond(x.sum() < 99, lambda x: m(x.sin(), "tp", None).exp(), torch.cos, (x,))

    check_function(function, torch.randn(5, 3), codegen=codegen)
    assert [note.name for note in last_report().fallbacks] == ["mark_sharding"]


@pytest.mark.parametrize("codegen", ["eager", extended("inductor")])
@on_ranks(2)
def test_replicas_agree_on_a_draw_in_a_body_however_they_were_seeded(codegen):
    mesh, x = tp_mesh(), torch.ones(64)

    def function(x):
        x = tpcompile.mark_sharding(x + 1, mesh, ("tp",))
        return torch.cond(x[0] > 0, F.dropout, torch.cos, (x,))

    torch.manual_seed(mesh.get_rank())
    assert_same_on_all_ranks(y := compiled(function, codegen=codegen)(x))
    assert set(y.tolist()) == {0, 4}


@on_ranks(2)
def test_collectives_in_a_body_are_reported():
    group = tp_mesh().get_group()

    def summed(x):
        return functional.all_reduce(x, "sum", group)

    x = torch.ones(3)
    assert_close(compiled(lambda x: torch.cond(x[0] > 0, summed, torch.cos, (x,)))(x), 2 * x)
    (collective,) = last_report().collectives
    assert collective.kind == "all_reduce" and "in a body of cond" in collective.cause


@pytest.mark.extended
@on_ranks(2)
def test_a_body_that_splits_a_cache_is_refused():
    heads = text_of(Annotation(axes_of(tp_mesh()), (AxisShard(0, 0),), ((0, 4),), "cache"))

    def branch(x):
        return from_shards(to_shards(x, heads) + 1, heads)

    with pytest.raises(tpcompile.ShardingError, match="The body of cond reads or makes a DTensor"):
        compiled(lambda x: torch.cond(x[0] > 0, branch, torch.cos, (x,)))(torch.ones(4))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mark, x):
        ctx.save_for_backward(x)
        ctx.mark = mark
        return mark(x.sin(), "tp", None).sum(0)

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.mark(ctx.saved_tensors[0].cos(), None, "tp") * gradient


def in_a_function(mark, x):
    return Sine.apply(mark, x)


def in_a_checkpoint(mark, x):
    return checkpoint(lambda x: mark(x.sin(), "tp", None).sum(0), x, use_reentrant=False)


def in_a_derivative(mark, x):
    return torch.func.grad(lambda x: mark(x.sin(), "tp", None).sum(0).exp().sum())(x)


@pytest.mark.extended
@pytest.mark.parametrize("function", [in_a_function, in_a_checkpoint, in_a_derivative])
@on_ranks(2)
def test_a_mark_holds_in_a_body_that_tracing_writes_out(function):
    check_function(function, torch.randn(5, 3))
    assert planned().total() and not last_report().fallbacks
