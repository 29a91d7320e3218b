"""Which kernels whole models get, and that they still give one process's results."""

import copy
from collections import Counter

import pytest
import torch

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    assert_trains_alike,
    check_model,
    compiled,
    last_report,
    planned,
    sharded_copy,
    train_step,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_devices
from tpcompile.testing.families import batch_for, hugging_face
from tpcompile.tools.explain.dry_run import fake_mesh

from .support import both_ways, kernels, reason_against


def joined(name):
    return {f"{name}_backward_input", f"{name}_backward_weight"}


EVERY_MODEL = both_ways("attention", "norm") | {"head_loss_forward_backward"}
SWIGLU, GEGLU = (both_ways(name) | joined(name) for name in ("swiglu", "geglu"))
QKV = {"qkv_forward"} | joined("qkv")
QKV_ROPE = {"qkv_rope_forward"} | joined("qkv")

# The kernels beyond those of every model, the norms, and what is declined.
FAMILIES = {
    ("llama", "sdpa"): (SWIGLU | QKV_ROPE, 3, set()),
    ("qwen3", "sdpa"): (SWIGLU | QKV, 5, {"rope"}),
    ("gemma2", "eager"): (GEGLU | QKV_ROPE, 5, set()),
    ("phi3", "sdpa"): (both_ways("swiglu") | {"qkv_rope_forward"}, 3, set()),
    ("gpt2", "eager"): (both_ways("gelu"), 3, set()),
}


def padded_batch(family):
    batch = batch_for(family)
    batch["attention_mask"] = torch.arange(9).ge(torch.tensor([[3], [0]])).long()
    return batch


def assert_fuses_as_listed(family, attention):
    own, norms, declined = FAMILIES[family, attention]
    assert set(kernels()) == EVERY_MODEL | own
    assert kernels()["norm_forward"] == kernels()["norm_backward"] == norms
    assert {note.name for note in last_report().declined} - {"overlap"} == declined


ON_REAL_RANKS = [("llama", "sdpa"), ("gemma2", "eager")]
OTHERS = [case for case in FAMILIES if case not in ON_REAL_RANKS]


@pytest.mark.parametrize("family, attention", [*ON_REAL_RANKS, *(extended(*case) for case in OTHERS)])
@on_devices(2)
def test_hugging_face_families(family, attention):
    reference, batch = hugging_face(family, attention, num_hidden_layers=1), padded_batch(family)
    model = sharded_copy(reference, example_inputs=batch)
    got, want = compiled(lambda: model(**batch).loss, kernels="triton")(), reference(**batch).loss
    for loss in (got, want):
        loss.backward()
    assert_close(got, want)
    assert_gradients_close(model, reference)
    assert_fuses_as_listed(family, attention)


@pytest.mark.parametrize("family, attention", OTHERS)
def test_the_fusions_of_one_rank(family, attention):
    torch.compiler.reset()
    model, batch = hugging_face(family, attention, num_hidden_layers=1), padded_batch(family)
    with fake_mesh({"tp": 2}) as mesh:
        tpcompile.parallelize(model, mesh, example_inputs=batch)
        compiled(lambda: model(**batch).loss, kernels="triton")()
    assert_fuses_as_listed(family, attention)


def test_a_weight_of_several_projections_fuses_where_it_is_whole():
    torch.compiler.reset()
    model, batch = hugging_face("phi3", num_hidden_layers=1), batch_for("phi3")
    with torch.no_grad():
        assert_close(compiled(model, kernels="triton")(**batch).logits, model(**batch).logits)
    assert set(kernels()) >= {"qkv_rope_forward", "swiglu_forward"}
    assert "logits are returned" in reason_against("head_loss")


@pytest.mark.parametrize("cache, tokens", [("dynamic", 2), extended("dynamic", 3), extended("static", 3)])
@on_devices(2)
def test_decoding_leaves_no_product_to_pytorch(cache, tokens):
    reference, prompt = hugging_face("llama", num_hidden_layers=1), batch_for("llama")["input_ids"]
    model = sharded_copy(reference, example_inputs={"input_ids": prompt})
    model.forward = compiled(model.forward, kernels="triton")
    how = dict(max_new_tokens=tokens, use_cache=True, return_dict_in_generate=True, output_logits=True)
    got, want = (m.generate(prompt, cache_implementation=cache, **how).logits for m in (model, reference))
    assert_close(torch.stack(got), torch.stack(want))
    layer = {"qkv_rope_forward": 1, "attention_decode": 1, "swiglu_forward": 1}
    assert kernels() == layer | {"norm_forward": 3, "skinny_forward": 3}


def heavy_ops_left_to_torch(step):
    with torch.profiler.profile() as profile:
        step()
    names = (event.name for event in profile.events())
    return Counter(name for name in names if name in ("aten::mm", "aten::addmm") or "dot_product" in name)


@pytest.mark.parametrize(
    "codegen, sequence_parallel",
    [pytest.param("eager", True, marks=pytest.mark.quick), extended("inductor", False)],
)
@on_devices(2)
def test_a_sharded_block_runs_on_the_kernels(codegen, sequence_parallel):
    reference = Tower(depth=1, bias=True, hidden=75)
    inputs, options = reference.inputs(), {"kernels": "triton", "codegen": codegen, "overlap": False}
    run = check_model(reference, inputs, PLAN, options, sequence_parallel=sequence_parallel)
    assert set(kernels()) == both_ways("attention", "norm") | SWIGLU | QKV
    # The two row-wise projections remain, with their weights' gradients and one input gradient.
    assert heavy_ops_left_to_torch(lambda: train_step(run, inputs)) == {"aten::addmm": 2, "aten::mm": 3}
    assert not last_report().declined


@pytest.mark.extended
@on_devices(2)
def test_dynamic_lengths_under_sequence_parallelism():
    reference = Tower(depth=1)
    model = sharded_copy(reference, PLAN, sequence_parallel=True)
    run, reports = compiled(model, kernels="triton"), []
    for length in (9, 5):
        inputs = reference.inputs(length=length)
        torch._dynamo.maybe_mark_dynamic(inputs["x"], 1)
        assert_trains_alike(run, model, reference, inputs)
        reports.append(last_report())
    assert reports[0] is reports[1]
    assert set(kernels()) >= both_ways("attention", "norm", "swiglu")


@pytest.mark.parametrize("autocast", [True, extended(False)], ids=["autocast", "bf16"])
def test_low_precision_is_as_accurate_as_pytorchs(autocast):
    torch.compiler.reset()
    exact, batch = hugging_face("llama", num_hidden_layers=1).bfloat16().double(), batch_for("llama")
    ours, theirs = (copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16) for _ in range(2))
    exact(**batch).loss.backward()
    with torch.autocast(torch.get_default_device().type, enabled=autocast):
        losses = [compiled(lambda: ours(**batch).loss, kernels="triton")(), theirs(**batch).loss]
    sum(losses).backward()
    assert set(kernels()) == EVERY_MODEL | SWIGLU | QKV_ROPE
    for got, peer, want in zip(ours.parameters(), theirs.parameters(), exact.parameters(), strict=True):
        assert (got.grad - want.grad).norm() <= 2 * (peer.grad - want.grad).norm()


@pytest.mark.extended
@on_devices(4)
def test_ranks_without_heads_skip_the_kernel():
    reference = Tower(heads=2, kv_heads=1, depth=1, hidden=3)
    check_model(reference, reference.inputs(), PLAN, {"kernels": "triton"})
    assert planned()
