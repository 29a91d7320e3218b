"""Plans written for `parallelize_module` and Hugging Face, on unedited models."""

import copy
import pickle

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
)
from torch.nn import functional as F

import tpcompile
from tests.support.checks import (
    QUICK,
    assert_close,
    assert_gradients_close,
    assert_trains_alike,
    check_model,
    compiled,
    last_report,
    planned,
    sharded_copy,
    tp_mesh,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import on_devices
from tests.support.style_models import VOCABULARY, Llama
from tpcompile.api.styles import parse_style
from tpcompile.testing.families import batch_for, hugging_face

extended = pytest.mark.extended


def layer_plan():
    return {
        "attention_norm": SequenceParallel(),
        "attention": PrepareModuleInput(
            input_layouts=(Shard(1), Replicate()), desired_input_layouts=(Replicate(), Replicate())
        ),
        "attention.w[qkv]": ColwiseParallel(use_local_output=False),
        "attention.wo": RowwiseParallel(output_layouts=Shard(1)),
        "ffn_norm": SequenceParallel(),
        "feed_forward": PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
        "feed_forward.w[13]": ColwiseParallel(),
        "feed_forward.w2": RowwiseParallel(output_layouts=Shard(1)),
    }


def llama_plan(splits_logits):
    return {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "layers.*": layer_plan(),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(
            input_layouts=Shard(1),
            output_layouts=Shard(-1) if splits_logits else Replicate(),
            use_local_output=not splits_logits,
        ),
    }


def assert_learns_alike(run, model, reference, length=6):
    tokens = torch.randint(VOCABULARY, (2, length))
    logits, wanted = run(tokens), reference(tokens)
    with loss_parallel():
        for each in (logits, wanted):
            F.cross_entropy(each.flatten(0, 1), tokens.flatten()).backward()
    assert_close(logits, wanted)
    assert_gradients_close(model, reference)
    return logits


@on_devices(2)
def test_the_tutorials_plan_with_loss_parallel():
    reference = Llama()
    model = pickle.loads(pickle.dumps(copy.deepcopy(sharded_copy(reference, llama_plan(True)))))
    for run in (compiled(model), model):
        assert assert_learns_alike(run, model, reference).placements == (Shard(2),)
    # Around the embedding, attention and the MLP. Backward also sums the gradients of the norms and a bias.
    each_way = {
        (phase, kind): 3 for phase in ("forward", "backward") for kind in ("all_gather", "reduce_scatter")
    }
    # It gathers the inputs of attention, the MLP and the head again, which forward did not keep.
    assert planned() == each_way | {("backward", "all_gather"): 3 + 3, ("backward", "all_reduce"): 1}


@extended
@pytest.mark.parametrize("splits_logits", [True, False])
@pytest.mark.parametrize("how", ["lengths", "checkpoints", "inductor"])
@on_devices(2)
def test_the_tutorials_plan_in_other_settings(how, splits_logits):
    reference = Llama(recomputes=how == "checkpoints")
    model = sharded_copy(reference, llama_plan(splits_logits))
    run = compiled(model, codegen="inductor" if how == "inductor" else "eager")
    for length in (6, 7, 3, 1) if how == "lengths" else (5,):
        assert isinstance(assert_learns_alike(run, model, reference, length), DTensor) == splits_logits


@extended
@on_devices(2)
def test_layouts_hold_across_a_graph_break():
    reference, before = Llama(), len(tpcompile.reports())
    model = sharded_copy(reference, llama_plan(True))
    model.layers["0"].attention.wq.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert assert_learns_alike(compiled(model, fullgraph=False), model, reference).placements == (Shard(2),)
    assert sum(planned(each)["forward", "reduce_scatter"] for each in tpcompile.reports()[before:]) >= 2


@extended
@on_devices(2)
def test_layouts_keep_the_kernels_of_plain_sequence_parallelism():
    spelt_out = PLAN | {
        "*_norm": SequenceParallel(),
        "blocks.*.[qkv]": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.gate": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.out": RowwiseParallel(output_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    found = []
    for plan in (PLAN, spelt_out):
        model = Tower(depth=1)
        check_model(model, model.inputs(), plan, {"kernels": "triton"}, sequence_parallel=True)
        found.append({kernel.name for kernel in last_report().kernels})
        assert planned()["forward", "reduce_scatter"] == planned()["backward", "reduce_scatter"] == 2
    assert found[0] == found[1] >= {"qkv_backward_input", "swiglu_forward"}, found


@on_devices(2)
def test_equal_blocks_with_plans_of_their_own_compile_once():
    reference, before = Llama(depth=3), len(tpcompile.reports())
    model = sharded_copy(reference, {f"layers.{i}": layer_plan() for i in range(3)})
    for layer in model.layers.values():
        layer.compile(backend="tpcompile", fullgraph=True, options=QUICK)
    tokens = torch.randint(VOCABULARY, (2, 5))
    with torch.no_grad():
        assert_close(model(tokens), reference(tokens))
    assert len(tpcompile.reports()) == before + 1
    assert planned()["forward", "reduce_scatter"] == 2


@pytest.mark.parametrize("blocks_first", [True, False])
@on_devices(2)
def test_one_call_for_the_model_and_one_for_each_block(blocks_first):
    reference = Llama(depth=2)
    model, at_once = copy.deepcopy(reference), sharded_copy(reference, plan := llama_plan(True))
    del plan["layers.*"]
    calls = [(model, plan), *((layer, layer_plan()) for layer in model.layers.values())]
    for module, each in calls[::-1] if blocks_first else calls:
        tpcompile.parallelize(module, tp_mesh(), each)
    assert tpcompile.plan_of(model) == tpcompile.plan_of(at_once)
    assert type(model.layers["1"].attention) is type(at_once.layers["0"].attention)
    assert assert_learns_alike(model, model, reference).placements == (Shard(2),)


@on_devices(2)
def test_a_style_name_may_differ_in_case_and_spaces():
    sloppy = {key: f" {style.title()}\t" for key, style in PLAN.items()} | {"blocks.*": "ALL_REDUCE "}
    assert tpcompile.plan_of(sharded_copy(Tower(), sloppy)) == tpcompile.plan_of(sharded_copy(Tower(), PLAN))


def test_every_style_of_hugging_face_is_known():
    from transformers.distributed import expert_parallel, tensor_parallel  # noqa: F401  # they register them

    splits = {name: parse_style(name).splits for name in tensor_parallel.ALL_PARALLEL_STYLES}
    assert len(splits) > 15
    assert all(splits[name] == "outputs" for name in splits if "colwise" in name)
    assert all(splits[name] == "inputs" for name in splits if "rowwise" in name)


@extended
@on_devices(2)
def test_torch_styles_over_a_hugging_face_models_own_plan():
    reference, batch = hugging_face("llama"), batch_for("llama")
    gathers = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    plan = reference.tp_plan | {
        "model.layers.*": {
            "*layernorm": SequenceParallel(),
            "self_attn": gathers,  # which is called with keywords alone
            "mlp": gathers,
        },
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    model = sharded_copy(reference, plan)
    run = compiled(model)
    assert_trains_alike(run, model, reference, batch)
    assert planned()["forward", "reduce_scatter"] >= 4
    assert run(**batch).logits.placements == (Shard(2),)
