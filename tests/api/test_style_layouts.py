"""A style's layout arguments decide where a module's inputs and outputs live."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)

import tpcompile
from tests.support.checks import assert_close, check_model, compiled, grid, last_report, sharded_copy
from tests.support.pool import on_ranks
from tests.support.style_models import WIDTH, Attention, FeedForward
from tpcompile import ShardingError

extended = pytest.mark.extended


class Scaled(nn.Module):
    """Its sum over a dimension needs a collective only if that dimension is split."""

    def forward(self, x, factor=None):
        return x.sum(0) * (1 if factor is None else factor.sum())


class Caller(nn.Module):
    def __init__(self, inner, by_keyword=False):
        super().__init__()
        self.inner, self.by_keyword = inner, by_keyword

    def forward(self, x):
        return self.inner(x=x.sin()) if self.by_keyword else self.inner(x.sin())


def prepared(given, desired):
    return PrepareModuleInput(input_layouts=(given, Shard(0)), desired_input_layouts=(desired, Shard(0)))


def forward_kinds():
    return [each.kind for each in last_report().collectives if each.phase == "forward"]


@pytest.mark.parametrize(
    "style, by_keyword, kinds",
    [
        (prepared(Shard(1), Shard(0)), True, ["all_to_all", "all_reduce"]),
        (
            PrepareModuleInput(
                input_kwarg_layouts={"x": Replicate()}, desired_input_kwarg_layouts={"x": Shard(0)}
            ),
            False,
            ["all_reduce"],
        ),
        (
            PrepareModuleOutput(output_layouts=Shard(0), desired_output_layouts=Shard(1)),
            False,
            ["all_to_all", "all_gather"],
        ),
        (
            PrepareModuleInputOutput(
                input_layouts=Replicate(),
                desired_input_layouts=Shard(0),
                output_layouts=Partial(),
                desired_output_layouts=Shard(-1),
            ),
            False,
            ["reduce_scatter", "all_gather"],
        ),
        (SequenceParallel(sequence_dim=0), False, ["reduce_scatter", "all_gather"]),
    ],
    ids=["input", "keyword", "output", "both", "sequence_dim"],
)
@on_ranks(2)
def test_layouts_decide_the_collectives(style, by_keyword, kinds):
    inputs = {"x": torch.randn(5, 4, 3, requires_grad=True)}
    check_model(Caller(Scaled(), by_keyword), inputs, {"inner": style})
    assert forward_kinds() == kinds


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = FeedForward(), FeedForward()

    def forward(self, x):
        return self.a(x) + self.b(x)


@extended
@pytest.mark.parametrize(
    "a, b, kinds",
    [
        (Partial(), Partial(), ["all_reduce"]),
        (Shard(0), Replicate(), ["all_gather", "all_reduce", "reduce_scatter"]),
    ],
    ids=str,
)
@on_ranks(2)
def test_a_rowwise_output_is_summed_as_its_layout_says(a, b, kinds):
    rowwise = {"a.w2": RowwiseParallel(output_layouts=a), "b.w2": RowwiseParallel(output_layouts=b)}
    inputs = {"x": torch.randn(4, 3, WIDTH, requires_grad=True)}
    check_model(Branches(), inputs, {"*.w[13]": "colwise"} | rowwise)
    assert sorted(forward_kinds()) == kinds


@extended
@on_ranks(4)
def test_layouts_leave_the_other_axes_of_the_mesh_alone():
    reference, x = FeedForward(), torch.randn(4, 6, WIDTH)
    plan = {
        "w[13]": ColwiseParallel(input_layouts=Shard(1)),
        "w2": RowwiseParallel(output_layouts=Shard(1)),
    }
    model, mesh = sharded_copy(reference, plan, grid()), grid()
    run = compiled(lambda x: tpcompile.shard(model(x), mesh, ("dp", "tp", None)))
    with torch.no_grad():
        assert_close(run(tpcompile.shard(x, mesh, ("dp", "tp", None))), reference(x))
    assert [(c.kind, c.axis) for c in last_report().collectives] == [
        ("all_gather", "tp"),
        ("reduce_scatter", "tp"),
    ]


@dataclasses.dataclass
class Answer:
    loss: torch.Tensor
    logits: torch.Tensor
    states: list


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(WIDTH, 7), Attention()

    def forward(self, x):
        logits = self.head(state := self.body(x, 1)).tanh()
        return Answer(logits.mean(), logits, [state])


@on_ranks(2)
def test_only_what_the_last_layers_ask_for_leaves_as_a_dtensor():
    keeps = ColwiseParallel(use_local_output=False)
    reference, x = Headed(), torch.randn(2, 3, WIDTH)
    model = sharded_copy(reference, {"head": keeps, "body.w[qkv]": keeps, "body.wo": RowwiseParallel()})
    with torch.no_grad():
        got, want = compiled(model)(x), reference(x)
    assert got.logits.placements == (Shard(2),)
    assert type(got.loss) is type(got.states[0]) is torch.Tensor
    assert_close(got.logits, want.logits)
    style = PrepareModuleOutput(
        output_layouts=Shard(1), desired_output_layouts=Shard(0), use_local_output=False
    )
    assert sharded_copy(FeedForward(), style)(x).placements == (Shard(0),)


@pytest.mark.parametrize(
    "layout, factor, match",
    [(Shard(3), None, "input 'x' of Scaled: .* does not fit"), (Shard(0), [1], "'factor'.* not a tensor")],
    ids=["dimension", "list"],
)
@on_ranks(2)
def test_layouts_that_do_not_fit_their_argument(layout, factor, match):
    class Lenient(Scaled):
        def forward(self, x, factor):
            return x * 2

    Lenient.__name__ = "Scaled"
    with pytest.raises(ShardingError, match=f"PrepareModuleInput cannot place .*{match}"):
        compiled(sharded_copy(Lenient(), prepared(layout, layout)))(torch.ones(2, 2), factor)
