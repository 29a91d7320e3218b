"""Which dataflow counts as a mixture of experts, and that the op computes what the model spelt out."""

import copy

import pytest
import torch

from tests.support.checks import assert_close, compiled, last_report, train_step
from tests.support.pool import extended
from tpcompile.api.tracing import trace
from tpcompile.experts.ops import EXPERTS_FORWARD
from tpcompile.testing.families import batch_for

from .support import Mixture, mixture_model, runs_the_op

SPELLINGS = ["unsorted", "scattered", "added_in_place", "by_product", "masked_as_in_transformers"]
SPELLINGS += ["counted_by_one_hot"]
LOOK_ALIKES = ["scaled_before", "with_capacity", "not_restored", "scores_unsorted", "overwritten"]
LOOK_ALIKES += ["changed_through_a_view", "normalised", "detached", "partly_without_autograd"]
LOOK_ALIKES += ["with_a_trained_slope", "with_counted_steps"]


def check(reference, inputs, tolerance=2e-5, **options):
    torch.compiler.reset()
    model = copy.deepcopy(reference)
    run = compiled(model, **options)
    assert_close(train_step(run, inputs), train_step(reference, inputs), tolerance=tolerance)
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            assert_close(got.grad, want.grad, name, tolerance)
    return lambda: train_step(run, inputs)


def declined():
    return [
        note.reason
        for note in last_report().declined
        if note.name == "experts" and "Triton" not in note.reason
    ]


def traced_mixtures(model, inputs):
    module = trace(model, inputs)[0]
    assert not [node for node in module.graph.nodes if "grouped_mm" in str(node.target)]
    return len(module.graph.find_nodes(op="call_function", target=EXPERTS_FORWARD))


@pytest.mark.quick
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_the_op(spelling):
    model, inputs = Mixture(spelling), {"x": torch.randn(3, 5, 16)}
    assert runs_the_op(check(model, inputs)), declined()
    assert traced_mixtures(model, inputs) == 1


@pytest.mark.parametrize("spelling", LOOK_ALIKES)
def test_other_dataflow_stays_and_is_reported(spelling):
    assert not runs_the_op(check(Mixture(spelling), {"x": torch.randn(3, 5, 16)}))
    assert declined()


@pytest.mark.parametrize("implementation", ["batched_mm", extended("grouped_mm")])
@pytest.mark.parametrize("family", ["gpt_oss", extended("qwen3_moe")])
def test_transformers_experts(family, implementation):
    model, batch = mixture_model(family), batch_for(family)
    model.set_experts_implementation(implementation)
    assert traced_mixtures(model, batch) == 1
    assert runs_the_op(check(model, batch)), declined()


@pytest.mark.extended
def test_dynamic_sizes():
    assert runs_the_op(check(Mixture(), {"x": torch.randn(3, 5, 16)}, dynamic=True)), declined()


@pytest.mark.extended
def test_torchs_own_grouped_product_in_bf16():
    model = mixture_model("qwen3_moe", num_experts=2).bfloat16()  # with two, no rounding changes a choice
    assert runs_the_op(check(model, batch_for("qwen3_moe"), tolerance=2e-2)), declined()


@pytest.mark.parametrize("spelling", ["unsorted", extended("masked_as_in_transformers")])
def test_the_op_with_pytorchs_grouped_product_as_on_a_gpu(spelling, monkeypatch):
    monkeypatch.setattr("tpcompile.experts.groups.has_grouped_kernel", lambda *matrices: True)
    step = check(Mixture(spelling, favourites=(1, 4)), {"x": torch.randn(3, 5, 16)})
    with torch.profiler.profile() as profile:
        step()
    assert sum(event.name == "aten::_grouped_mm" for event in profile.events()) >= 6
