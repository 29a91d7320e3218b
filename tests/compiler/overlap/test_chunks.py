"""With the tokens cut into parts, results stay the same and every rank runs the reported collectives."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_same_on_all_ranks,
    assert_trains_alike,
    check_function,
    check_model,
    compiled,
    grid,
    last_report,
    observed,
    planned,
    sharded_copy,
    train_step,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks
from tpcompile.testing.families import batch_for, hugging_face

ALWAYS = {"overlap": "always", "transport": "process_group"}


def collectives_of_parts():
    return [c for c in last_report().collectives if ", part " in c.cause]


def assert_runs_as_reported(step):
    assert_same_on_all_ranks([(c.phase, c.kind, c.cause) for c in last_report().collectives])
    assert sorted(observed(step).elements()) == sorted(kind for _, kind in planned().elements())


@pytest.mark.parametrize(
    "batch, length, sequence_parallel",
    [
        (3, 7, False),
        pytest.param(1, 7, True, marks=pytest.mark.quick),
        extended(1, 7, False),
        extended(1, 12, True),
        extended(2, 10, True),
    ],
)
@on_ranks(2)
def test_a_block_trains_alike_in_parts(batch, length, sequence_parallel):
    reference = Tower(depth=1, bias=True)
    inputs = reference.inputs(batch, length)
    run = check_model(reference, inputs, PLAN, ALWAYS, sequence_parallel=sequence_parallel)
    assert len(collectives_of_parts()) >= (12 if sequence_parallel else 8)
    assert_runs_as_reported(lambda: train_step(run, inputs))


class Mlp(nn.Module):
    def __init__(self, hidden=24):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16), nn.Linear(16, hidden), nn.Linear(hidden, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Mlps(nn.Module):
    PLAN = (("*.up", "colwise"), ("*.down", "rowwise"))

    def __init__(self, depth=2, hidden=24):
        super().__init__()
        self.blocks = nn.Sequential(*(Mlp(hidden) for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)

    def inputs(self, batch=2, length=6):
        return {"x": torch.randn(batch, length, 16, requires_grad=True)}


def check_lengths(reference, plan, batch, sequence_parallel, **options):
    model = sharded_copy(reference, plan, sequence_parallel=sequence_parallel)
    run, before = compiled(model, **ALWAYS, **options), len(tpcompile.reports())
    for length in (16, 15, 2, 3, 33):
        inputs = reference.inputs(batch, length)
        torch._dynamo.mark_dynamic(inputs["x"], 1)
        assert_trains_alike(run, model, reference, inputs)
    assert len(tpcompile.reports()) == before + 1
    assert {c.phase for c in collectives_of_parts()} == {"forward", "backward"}


@pytest.mark.extended
@pytest.mark.parametrize(
    "codegen, sequence_parallel", [("eager", True), ("inductor", True), ("inductor", False)]
)
@on_ranks(2)
def test_one_compile_serves_every_length(codegen, sequence_parallel):
    check_lengths(Mlps(), dict(Mlps.PLAN), 1, sequence_parallel, codegen=codegen)


@pytest.mark.extended
@pytest.mark.parametrize("batch, sequence_parallel", [(1, False), (2, True)])
@on_ranks(2)
def test_one_compile_serves_every_length_with_attention(batch, sequence_parallel):
    check_lengths(Tower(depth=1, bias=True), PLAN, batch, sequence_parallel)


@on_ranks(2)
def test_products_behind_one_gather_are_summed_into_one_scatter():
    def function(mark, x, a, b, c, d, bias):
        x = mark(mark(x, "tp", None), None, None)
        left, right = x @ mark(a, None, "tp"), x @ mark(b, None, "tp")
        return mark(torch.addmm(bias, left, mark(c, "tp", None)) + right @ mark(d, "tp", None), "tp", None)

    shapes = [(9, 8), (8, 6), (8, 5), (6, 8), (5, 8), (8,)]
    check_function(function, *map(torch.randn, shapes), **ALWAYS)
    assert [c.kind for c in collectives_of_parts() if c.phase == "forward"].count("reduce_scatter") == 2


@pytest.mark.extended
@on_ranks(4)
def test_ranks_without_features_or_tokens_run_the_same_collectives():
    reference = Mlps(hidden=3)
    inputs = reference.inputs(1, 5)
    run = check_model(reference, inputs, dict(Mlps.PLAN), ALWAYS, sequence_parallel=True)
    assert collectives_of_parts()
    assert_runs_as_reported(lambda: train_step(run, inputs))


@pytest.mark.extended
@on_ranks(4)
def test_a_batch_that_another_axis_splits_is_cut_on_each_rank():
    class Replicas(Tower):
        def forward(self, x):
            return super().forward(tpcompile.mark_sharding(x, mesh, ("dp", None, None)))

    mesh, reference = grid(), Replicas(depth=1)
    inputs = reference.inputs(batch=5, length=1)
    run = check_model(reference, inputs, PLAN, ALWAYS, mesh=mesh)
    assert sum(c.axis == "tp" for c in collectives_of_parts()) >= 8
    assert_runs_as_reported(lambda: train_step(run, inputs))


@pytest.mark.extended
@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2)
def test_dropout_keeps_its_mask_under_checkpointing(sequence_parallel):
    class Dropping(Mlps):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(lambda x, f=block: nn.functional.dropout(f(x), 0.3), x, use_reentrant=False)
            return x

    reference, results = Dropping(), []
    inputs = reference.inputs()
    for overlap in (False, "always"):
        model = sharded_copy(reference, dict(Mlps.PLAN), sequence_parallel=sequence_parallel)
        torch.manual_seed(1)
        output = train_step(compiled(model, overlap=overlap), inputs)
        results.append([output, *(p.grad.full_tensor() for p in model.parameters())])
    assert collectives_of_parts()
    assert (output == 0).any()
    for want, got in zip(*results, strict=True):
        assert_close(got, want)


@on_ranks(2)
def test_a_weight_gradient_is_rounded_once():
    """The parts give 257 and 1. In bf16, 257 is 256, and so is 256 + 1."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.25)
    model = sharded_copy(model, {"0": "colwise", "1": "rowwise"})
    weights = torch.tensor([256.0, 1.0, 1.0, 0.0]).view(4, 1).expand(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        output = compiled(model, **ALWAYS)(torch.ones(4, 4))
    output.backward(weights.bfloat16())
    assert len(collectives_of_parts()) == 2
    assert all((parameter.grad.full_tensor() == 258).all() for parameter in model.parameters())


@on_ranks(2)
def test_inference_in_parts_writes_to_its_input():
    class Writing(Mlps):
        def forward(self, x):
            return x.add_(self.blocks(x)).sum(1)

    reference = Writing()
    run, x = compiled(sharded_copy(reference, dict(Mlps.PLAN)), **ALWAYS), torch.randn(2, 6, 16)
    expected = copy.deepcopy(x)
    with torch.no_grad():
        assert_close(run(x), reference(expected))
    assert_close(x, expected)
    assert len(collectives_of_parts()) == 4


@pytest.mark.extended
@pytest.mark.parametrize("batch", [2, 1])
@on_ranks(2)
def test_kernels_run_on_the_parts(batch):
    reference, names = Tower(depth=1), []
    for overlap in (False, "always"):
        run = compiled(model := sharded_copy(reference, PLAN), kernels="triton", overlap=overlap)
        reference.zero_grad()
        assert_trains_alike(run, model, reference, reference.inputs(batch, 6))
        names.append({kernel.name for kernel in last_report().kernels})
    assert len(collectives_of_parts()) == 8
    assert names[1] == names[0] > {"attention_backward", "qkv_backward_weight"}


@pytest.mark.extended
@pytest.mark.parametrize("family, sequence_parallel", [("llama", True), ("gpt2", False)])
@on_ranks(2)
def test_a_language_model_is_cut_up_to_its_head(family, sequence_parallel):
    batch = batch_for(family)
    check_model(
        hugging_face(family), batch, None, ALWAYS, example_inputs=batch, sequence_parallel=sequence_parallel
    )
    assert len(collectives_of_parts()) >= 16
    assert not [c for c in collectives_of_parts() if "loss" in c.source]
