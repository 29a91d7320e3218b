"""Optimizers, clipping, frozen parameters and PEFT's LoRA, beside one process."""

import copy
import functools
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    check_model,
    compiled,
    grid,
    last_report,
    planned,
    sharded_copy,
    tp_mesh,
    train_step,
    whole,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tests.support.state import assert_same_values, losses, mesh_of, on_meta, one_layer, with_fsdp
from tpcompile import ShardingError
from tpcompile.testing.families import batch_for

OPTIMIZERS = [
    functools.partial(kind, lr=0.01, **more, **{way: True})
    for kind, more in [(torch.optim.AdamW, {"eps": 1e-4}), (torch.optim.SGD, {"momentum": 0.9})]
    for way in ("foreach", "fused")
] + [functools.partial(torch.optim.Adagrad, eps=1e-4, fused=True)]


@pytest.mark.parametrize("layout", ["tp4", pytest.param("2x2", marks=pytest.mark.extended)])
@on_ranks(4)
def test_optimizers_with_accumulation_and_clipping(layout):
    reference = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 7), nn.LayerNorm(7))
    model = sharded_copy(reference, {"0": "colwise", "2": "rowwise"}, mesh_of(layout))
    run = with_fsdp(model) if layout == "2x2" else compiled(model)
    for make in OPTIMIZERS:
        optimizers = make(model.parameters()), make(reference.parameters())
        for foreach, order in [
            (True, 2),
            (False, 2),
            (True, 1),
            (None, 3 if layout == "tp4" else float("inf")),
        ]:
            norms, inputs = [], torch.randn(2, 4, 3)
            for module, optimizer in zip((run, reference), optimizers, strict=True):
                for x in inputs:
                    train_step(module, {"input": x})
                norms.append(nn.utils.clip_grad_norm_(module.parameters(), 0.01, order, foreach=foreach))
                optimizer.step()
                optimizer.zero_grad()
            assert norms[1] > 0.01
            assert_close(*norms, f"the {order}-norm")
        for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
            assert_close(got, want, f"{name} after {make}")


@on_ranks(2)
def test_frozen_parameters_get_no_gradient_and_no_collective():
    reference = Tower().requires_grad_(False)
    reference.blocks[1].up.requires_grad_()
    check_model(reference, {"x": torch.randn(2, 10, 64)}, PLAN)
    assert planned() == {("forward", "all_reduce"): 4}
    # Trained norms would have their gradients summed over the ranks' tokens.
    reference = Tower(depth=1)
    reference.blocks[0].attention_norm.requires_grad_(False)
    reference.blocks[0].mlp_norm.requires_grad_(False)
    check_model(reference, reference.inputs(), PLAN, sequence_parallel=True)
    assert planned()["backward", "reduce_scatter"] == 2
    assert planned()["backward", "all_reduce"] == 0


def lora(model, **changes):
    settings = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | changes
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def tuned_pair(family, route, mesh, **changes):
    base, batch = one_layer(family), batch_for(family)
    torch.manual_seed(0)
    reference = lora(copy.deepcopy(base), **changes)
    if route == "after":
        model = sharded_copy(base, mesh=mesh, example_inputs=batch)
        torch.manual_seed(dist.get_rank() % mesh.size())
        model = lora(model, **changes)
        torch.manual_seed(0)
        return model, reference, base
    plan = {"model.layers.*.mlp.[gu]*_proj": "colwise", "*.down_proj": "rowwise"}
    how = {"inferred": {"example_inputs": batch}, "own": {}, "given": {"plan": plan}}[route]
    return sharded_copy(reference, mesh=mesh, **how), reference, base


def train_both(run, model, reference, batch):
    pairs = ((run, model), (reference, reference))
    got, want = (losses(r, torch.optim.SGD(m.parameters(), lr=1), batch, steps=3) for r, m in pairs)
    assert want[-1] < want[0] - 0.01
    assert_close(got, want, "the losses")


def assert_saves_and_merges(model, reference, base, batch, folder):
    want = reference(**batch).logits
    model.save_pretrained(folder / "adapter", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    for host in (copy.deepcopy(base), sharded_copy(base, example_inputs=batch)):
        assert_close(peft.PeftModel.from_pretrained(host, folder / "adapter")(**batch).logits, want)
    merged = model.merge_and_unload()
    assert_close(merged(**batch).logits, want)
    merged.save_pretrained(folder / "merged")
    assert_close(type(base).from_pretrained(folder / "merged")(**batch).logits, want)


@pytest.mark.parametrize(
    "family, route",
    [
        ("llama", "after"),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                ("llama", "own"),
                ("llama", "inferred"),
                ("gpt2", "inferred"),
                ("gpt2", "after"),
                ("phi3", "after"),
            ]
        ),
    ],
)
@on_ranks(2)
def test_a_lora_fine_tune(family, route, tmp_path):
    (model, reference, base), batch = tuned_pair(family, route, tp_mesh()), batch_for(family)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    train_both(compiled(model), model, reference, batch)
    if (
        family == "llama"
    ):  # The embedding and the logits add one each. The first layer's input has no gradient.
        assert planned() == {
            ("forward", "all_reduce"): 3,
            ("forward", "all_gather"): 1,
            ("backward", "all_reduce"): 4,
        }
        assert sum(c.bytes < 1000 for c in last_report().collectives) == 2  # of the adapter's rank
    assert not last_report().fallbacks
    assert not [c for c in last_report().collectives if "a weight" in c.cause]
    assert_saves_and_merges(model, reference, base, batch, tmp_path)


@pytest.mark.parametrize("route", ["inferred", "own", "given"])
@on_ranks(2)
def test_an_adapter_is_split_as_its_layer_is(route):
    plan = tpcompile.plan_of(tuned_pair("llama", route, tp_mesh())[0].get_base_model().model.layers[0].mlp)
    assert plan["up_proj.base_layer.weight"] == plan["up_proj.lora_B.default.weight"] == ("tp", None)
    assert plan["down_proj.base_layer.weight"] == plan["down_proj.lora_A.default.weight"] == (None, "tp")
    assert plan["up_proj.lora_A.default.weight"] == plan["down_proj.lora_B.default.weight"] == (None, None)


@on_ranks(2)
def test_adapters_have_full_sizes_whatever_peft_calls_its_functions():
    def tuned(model):
        torch.manual_seed(0)
        model = lora(model, target_modules=["0", "1"], task_type=None)
        for each in (model, copy.deepcopy(model)):
            each.add_adapter("second", peft.LoraConfig(target_modules=["0", "1", "2"]))
        return model

    base = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 8), nn.Linear(8, 2))
    sizing = peft.tuners.tuners_utils._get_in_out_features
    code = sizing.__code__
    sizing.__code__ = code.replace(co_name="renamed", co_qualname="renamed")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?i).*tp.plan")
            model = tuned(sharded_copy(base, {"[02]": "rowwise", "1": "colwise"}))
    finally:
        sizing.__code__ = code
    assert_same_values(model, tuned(base))


@pytest.mark.extended
@pytest.mark.parametrize(
    "route, changes",
    [
        ("inferred", {"use_dora": True}),
        ("after", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["norm"]}),
    ],
    ids=str,
)
@on_ranks(2)
def test_other_kinds_of_lora(route, changes):
    (model, reference, _), batch = tuned_pair("llama", route, tp_mesh(), **changes), batch_for("llama")
    train_both(compiled(model), model, reference, batch)
    assert_close(model.merge_and_unload()(**batch).logits, reference.merge_and_unload()(**batch).logits)


@pytest.mark.extended
@on_ranks(4)
def test_a_lora_under_fsdp(tmp_path):
    (model, reference, base), batch = tuned_pair("llama", "after", grid()["tp"]), batch_for("llama")
    train_both(with_fsdp(model), model, reference, batch)
    model.save_pretrained(tmp_path, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_close(loaded(**batch).logits, reference(**batch).logits)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(type(base).from_pretrained(tmp_path / "merged")(**batch).logits, reference(**batch).logits)
    with pytest.raises(ShardingError, match="before fully_shard"):
        lora(with_fsdp(sharded_copy(base, mesh=grid()["tp"])))


@on_ranks(2)
def test_a_lora_on_a_meta_model_starts_as_its_checkpoint(tmp_path):
    base = one_layer("llama")
    base.save_pretrained(tmp_path)
    dist.barrier()
    model = tpcompile.parallelize(lora(on_meta(one_layer, "llama"), modules_to_save=["norm"]), tp_mesh())
    tpcompile.materialize(model, tmp_path)
    assert whole(model.get_base_model().model.layers[0].mlp.up_proj.lora_A.default.weight).all()
    assert_same_values(model.merge_and_unload(), base)


@on_ranks(2)
def test_a_second_call_places_parameters_that_were_added():
    reference = Tower(depth=1)
    model = sharded_copy(reference, PLAN)
    for module, seed in ((reference, 0), (model, dist.get_rank())):
        torch.manual_seed(seed)
        module.blocks.append(nn.Linear(64, 5))
    with pytest.raises(ShardingError, match="split otherwise"):
        tpcompile.parallelize(model, tp_mesh(), {"blocks.0.q": "rowwise"})
    tpcompile.parallelize(model, tp_mesh(), {"blocks.1": "colwise"})
    assert tpcompile.plan_of(model)["blocks.1.weight"] == ("tp", None)
    torch.manual_seed(0)
    assert_trains_alike(model, model, reference, reference.inputs())
