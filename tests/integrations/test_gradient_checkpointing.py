"""Hugging Face's gradient checkpointing, with no setting of Dynamo's."""

import contextlib
import copy
import logging
from unittest import mock

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tpcompile
from tests.support.checks import QUICK, assert_close, assert_gradients_close, products, tp_mesh
from tests.support.pool import extended, on_devices, on_ranks
from tpcompile.backend import compile_graph
from tpcompile.model import modules
from tpcompile.testing.families import batch_for, hugging_face

NO_DROPOUT = {
    "gpt2": dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "bert": dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "t5": dict(dropout_rate=0.0),
}


class Backend:
    """Ours, which also notes the checkpoint regions whose products are to be recomputed."""

    def __init__(self):
        self.graphs, self.regions = 0, set()

    def __call__(self, module, inputs):
        run = compile_graph(module, inputs, options=QUICK, watch=lambda x: x.observers.append(self.observe))
        self.graphs += 1
        return run

    def observe(self, end):
        for node in end.graph.nodes:
            is_recomputed = "RECOMPUTE" in str(node.meta.get("recompute"))
            if is_recomputed and node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                self.regions.add((self.graphs, node.meta["ac_graph_id"]))


def enable(model, reentrant=False):
    model.gradient_checkpointing_enable({} if reentrant is None else {"use_reentrant": reentrant})


def pair(family="llama", when="after", reentrant=False, lora=False, depth=1, attention="sdpa", **changes):
    """A parallelized model and its reference, both checkpointed."""
    changes = NO_DROPOUT.get(family, {}) | changes
    reference = hugging_face(family, attention, num_hidden_layers=depth, **changes)
    if lora:
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        reference = peft.get_peft_model(reference, config)
    model = copy.deepcopy(reference.train())
    enable(reference, reentrant)
    if when == "before":
        enable(model, reentrant)
    tpcompile.parallelize(model, tp_mesh(), example_inputs=batch_for(family))
    if when == "after":
        enable(model, reentrant)
    return model, reference


def layers_of(model):
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compile_as(how, model, fullgraph=True):
    backend = Backend()
    if how == "blocks":
        for layer in layers_of(model):
            layer.compile(backend=backend, fullgraph=fullgraph)
        return model, backend
    function = model if how == "model" else lambda **batch: {"loss": model(**batch).loss}
    return torch.compile(function, backend=backend, fullgraph=fullgraph), backend


@contextlib.contextmanager
def compiling_layers(model):
    """Fails if one of the layers gathers its weights."""
    with mock.patch.object(modules, "_read_eagerly", wraps=modules._read_eagerly) as read:
        yield
    inside = {id(p) for layer in layers_of(model) for p in layer.parameters()}
    assert inside and not [call.args[1] for call in read.call_args_list if id(call.args[0]) in inside]


def assert_trains_alike(run, model, reference, batch, outputs=(), **arguments):
    with compiling_layers(model):
        got, want = (each(**batch, **arguments) for each in (run, reference))
        for result in (got, want):
            extra = sum(x.sin().mean() for name in outputs for x in result[name])
            (result["loss"] + extra).backward()
    assert_close(got["loss"], want["loss"], "loss")
    for name in outputs:
        for mine, right in zip(got[name], want[name], strict=True):
            assert_close(mine, right, name)
    assert_gradients_close(model, reference)


def check(family="llama", how="loss", fullgraph=True, outputs=(), arguments=None, **settings):
    model, reference = pair(family, **settings)
    run, backend = compile_as(how, model, fullgraph)
    for _ in range(2):
        assert_trains_alike(run, model, reference, batch_for(family), outputs, **arguments or {})
    if how != "blocks":
        assert (backend.graphs, len(backend.regions)) == (1, len(layers_of(model)))


@pytest.mark.quick
@on_devices(2)
def test_lora_with_a_cache_in_the_config_and_hidden_states():
    from transformers.utils import logging as their_logging

    model, reference = pair(when="before", reentrant=True, lora=True, use_cache=True)
    run, backend = compile_as("model", model)
    batch = batch_for("llama") | {"output_hidden_states": True}
    their_logging.warning_once.cache_clear()
    with mock.patch.object(logging.Logger, "warning") as warning:
        assert run(**batch).hidden_states[0].requires_grad
    assert any("use_cache=True" in call.args[0] for call in warning.call_args_list)
    assert_trains_alike(
        run, model, reference, batch_for("llama"), ["hidden_states"], output_hidden_states=True
    )
    assert (backend.graphs, len(backend.regions)) == (1, 1)


@pytest.mark.parametrize("use_cache", [False, extended(True)])
@on_devices(2)
def test_a_layer_compiles_inside_a_checkpoint_of_the_users(use_cache):
    model, reference = pair(use_cache=use_cache)
    for each in (model, reference):
        each.gradient_checkpointing_disable()
    layers, backend = model.model.layers, Backend()
    layers[0] = checkpoint_wrapper(layers[0])
    run = torch.compile(model, backend=backend, fullgraph=True)
    assert_trains_alike(run, model, reference, batch_for("llama"))
    assert (backend.graphs, len(backend.regions)) == (1, 1)


@on_devices(2)
def test_side_effects_happen_in_forward_and_other_models_stay_as_they_were():
    model, reference = pair(use_cache=True)
    ours, theirs = [], []
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: ours.append(y))
    reference.model.layers[0].mlp.register_forward_hook(lambda _, x, y: theirs.append(y))
    run, backend = compile_as("loss", model)
    assert_trains_alike(run, model, reference, batch_for("llama"))
    assert len(backend.regions) == len(ours) == 1
    assert_close(ours[0], theirs[0])
    plain = torch.compile(reference, backend="eager", fullgraph=True)
    for use_cache, refusal in ((True, "Logger"), (False, "[sS]ide ?[eE]ffect")):
        with pytest.raises(torch._dynamo.exc.Unsupported, match=refusal):
            plain(**batch_for("llama"), use_cache=use_cache)


@pytest.mark.extended
@pytest.mark.parametrize("reentrant", [False, True])
@on_devices(2)
def test_a_layer_with_a_graph_break_is_still_compiled_and_recomputed(reentrant):
    model, reference = pair(reentrant=reentrant)
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(torch.compiler.disable(lambda *_: calls.append(1)))
    assert_trains_alike(compile_as("loss", model, fullgraph=False)[0], model, reference, batch_for("llama"))
    assert len(calls) == 2


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2", "mixtral", "bert", "t5"])
@on_devices(2)
def test_family(family):
    check(family, depth=2, use_cache=True, attention="eager" if family == "gemma2" else "sdpa")


@pytest.mark.extended
@pytest.mark.parametrize(
    "how, fullgraph, when, reentrant, lora",
    [
        ("model", False, "after", None, True),
        ("loss", False, "before", False, False),
        ("loss", True, "after", True, True),
        ("blocks", True, "before", True, True),
        ("blocks", True, "after", False, False),
        ("blocks", False, "after", None, True),
    ],
)
@on_devices(2)
def test_ways_to_enable_and_compile(how, fullgraph, when, reentrant, lora):
    check("llama", how, fullgraph, when=when, reentrant=reentrant, lora=lora, use_cache=True)


@pytest.mark.extended
@pytest.mark.parametrize("how", ["model", "blocks"])
@pytest.mark.parametrize("family, name", [("llama", "attentions"), ("mixtral", "router_logits")])
@on_devices(2)
def test_outputs_from_inside_the_layers(how, family, name):
    check(family, how, outputs=[name], arguments={f"output_{name}": True}, attention="eager", depth=2)


@pytest.mark.extended
@on_devices(2)
def test_hidden_states_of_more_blocks_than_dynamo_would_compile():
    depth = torch._dynamo.config.recompile_limit + 1
    check(how="blocks", outputs=["hidden_states"], arguments={"output_hidden_states": True}, depth=depth)


@pytest.mark.extended
@pytest.mark.parametrize("how", ["loss", "blocks"])
@on_ranks(2)
def test_backward_runs_the_layers_again(how):
    model, _ = pair("t5")
    run, batch = compile_as(how, model)[0], batch_for("t5")

    def work_of_backward():
        run(**batch)["loss"].backward()
        return products(run(**batch)["loss"].backward)

    checkpointed = work_of_backward()
    model.gradient_checkpointing_disable()
    assert checkpointed > 1.2 * work_of_backward()


@pytest.mark.extended
@on_devices(2)
def test_dropout_has_the_same_masks_in_backward():
    model, _ = pair("gpt2", attention="eager", resid_pdrop=0.3, attn_pdrop=0.3)
    (run, backend), batch, results = compile_as("loss", model), batch_for("gpt2"), []
    for seed in (1, 0, 0):
        if len(results) == 2:
            model.gradient_checkpointing_disable()
        torch.manual_seed(seed)
        loss = run(**batch)["loss"]
        results.append(
            [loss, *(x.full_tensor() for x in torch.autograd.grad(loss, list(model.parameters())))]
        )
    assert (backend.graphs, len(backend.regions)) == (2, 1)
    assert results[0][0] != results[1][0]
    for got, want in zip(*results[1:], strict=True):
        assert_close(got, want)
