"""Hugging Face's own classes, unedited and with no plan."""

import copy

import pytest
import torch
import transformers

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    check_model,
    compiled,
    last_report,
    planned,
    products,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.pool import extended, on_devices
from tpcompile.testing.families import FAMILIES, batch_for, hugging_face

ONLY_EAGER = ("gemma2",)
BY_DEFAULT = {("llama", "sdpa"), ("gpt2", "sdpa"), ("mixtral", "sdpa")}
CASES = [
    (family, attention) if (family, attention) in BY_DEFAULT else extended(family, attention)
    for family in FAMILIES
    for attention in (["eager"] if family in ONLY_EAGER else ["sdpa", "eager"])
]


def check_family(family, attention="sdpa", sequence_parallel=False, **changes):
    batch, reference = batch_for(family), hugging_face(family, attention, **changes)
    return check_model(reference, batch, example_inputs=batch, sequence_parallel=sequence_parallel)


def moved_weights():
    causes = [collective.cause for collective in last_report().collectives]
    return [cause for cause in causes if "a weight" in cause or cause.startswith("the cache")]


@pytest.mark.parametrize("family, attention", CASES)
@on_devices(2)
def test_family(family, attention):
    run = check_family(family, attention, num_hidden_layers=1)
    held = sum(p.to_local().numel() for p in run.parameters())
    half = sum(p.numel() for p in run.parameters()) / 2
    assert 0.95 * half <= held <= 1.05 * half
    assert not last_report().fallbacks
    assert not moved_weights()
    reference, batch = hugging_face(family, attention, num_hidden_layers=1), batch_for(family)
    ours, alone = (products(lambda m=m: train_step(m, batch)) for m in (run, reference))
    assert 0.9 * alone <= 2 * ours <= 1.3 * alone


@pytest.mark.extended
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@on_devices(2)
def test_sequence_parallelism(family):
    check_family(family, sequence_parallel=True)
    counts = planned()
    # The embedding and the head add one of each to the four of the layers. The logits are gathered.
    assert (counts["forward", "reduce_scatter"], counts["forward", "all_gather"]) == (5, 6)
    # Backward also gathers the inputs of the four and of the head again.
    assert (counts["backward", "reduce_scatter"], counts["backward", "all_gather"]) == (5, 5 + 5)
    assert (counts["forward", "all_reduce"], counts["backward", "all_reduce"]) == (0, 1)


@pytest.mark.parametrize(
    "family, attention", [("phi3", "sdpa"), pytest.param("qwen3", "eager", marks=pytest.mark.extended)]
)
@on_devices(4)
def test_sizes_that_the_mesh_does_not_divide(family, attention):
    sizes = dict(hidden_size=72, num_attention_heads=9, num_key_value_heads=3, intermediate_size=75)
    check_family(family, attention, num_hidden_layers=1, **sizes)
    assert not moved_weights()


@on_devices(2)
def test_the_loss_alone_never_gathers_the_vocabulary():
    batch, reference = batch_for("llama"), hugging_face("llama", num_hidden_layers=1)
    model = sharded_copy(reference, example_inputs=batch)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.to_local().shape[0] in (50, 51)
    loss, want = compiled(lambda: model(**batch).loss)(), reference(**batch).loss
    assert_close(loss, want)
    assert {kind for _, kind in planned()} == {"all_reduce"}
    assert max(c.bytes for c in last_report().collectives) == 2 * 9 * 64 * 4


@pytest.mark.extended
@on_devices(2)
def test_padding_checkpointing_and_changing_shapes():
    reference = hugging_face("llama", num_hidden_layers=1).train()
    reference.gradient_checkpointing_enable()
    model = sharded_copy(reference, example_inputs=batch_for("llama"), sequence_parallel=True)
    run, before = compiled(model, dynamic=True), len(tpcompile.reports())
    for shape in ((3, 9), (2, 14), (5, 3)):
        batch = batch_for("llama", *shape)
        batch["attention_mask"] = torch.ones(shape, dtype=torch.long)
        batch["attention_mask"][0, -1] = 0
        assert_trains_alike(run, model, reference, batch)
    assert len(tpcompile.reports()) - before == 1


@on_devices(2)
def test_a_models_own_plan():
    reference = hugging_face("qwen2", num_hidden_layers=1)
    run = check_model(reference, batch_for("qwen2"))
    assert tpcompile.plan_of(run)["model.layers.0.self_attn.q_proj.bias"] == ("tp",)


def check_generation(family, local_heads, changes=None, **how):
    reference = hugging_face(family, num_hidden_layers=1, **changes or {})
    prompt = batch_for(family, length=5)["input_ids"]
    model = sharded_copy(reference, example_inputs=batch_for(family))
    model.forward = compiled(model.forward)
    how |= dict(
        max_new_tokens=5, min_new_tokens=5, use_cache=True, return_dict_in_generate=True, output_logits=True
    )
    got, want = (m.generate(prompt, **copy.deepcopy(how)) for m in (model, reference))
    assert_close(torch.stack(got.logits), torch.stack(want.logits))
    cache, right = (
        getattr(x.past_key_values, "self_attention_cache", x.past_key_values) for x in (got, want)
    )
    assert cache.layers[0].inner.keys.shard.shape[1] == local_heads[tp_mesh().get_local_rank()]
    assert_close(cache.layers[0].keys, right.layers[0].keys)
    assert not moved_weights(), "a decode step moved the cache"


@pytest.mark.parametrize(
    "family, how",
    [
        pytest.param("llama", {}, marks=pytest.mark.quick),
        extended("llama", {"cache_implementation": "static"}),
        pytest.param("mistral", {"num_beams": 2}, marks=pytest.mark.extended),
    ],
    ids=str,
)
@on_devices(2)
def test_generation_keeps_the_cache_split(family, how):
    check_generation(family, [1, 1], **how)


@pytest.mark.extended
@on_devices(2)
def test_generation_with_cross_attention():
    check_generation("t5", [2, 2], {"num_decoder_layers": 1})


@pytest.mark.extended
@on_devices(2)
def test_generation_with_uneven_heads():
    check_generation("gpt2", [2, 1], {"hidden_size": 48, "num_attention_heads": 3})


@pytest.mark.extended
@on_devices(4)
def test_generation_with_fewer_kv_heads_than_ranks():
    check_generation("llama", [1, 1, 1, 1])


@pytest.mark.extended
@on_devices(2)
def test_caches_made_inside_the_model_or_by_another_one():
    reference, ids = hugging_face("llama", num_hidden_layers=1), batch_for("llama")["input_ids"]
    run = compiled(sharded_copy(reference, example_inputs=(ids,)))
    with torch.no_grad():
        want = reference(ids).logits[:, -2:]
        for first in (run, reference):
            cache = first(ids[:, :-2], use_cache=True).past_key_values
            assert cache.layers[0].keys.shape[1] == 2
            assert_close(run(ids[:, -2:], past_key_values=cache).logits, want)
            assert cache.layers[0].inner.keys.shard.shape[1] == 1
            assert type(cache) is transformers.DynamicCache
