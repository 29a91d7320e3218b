"""What the compiler does for the sake of CUDA graphs, as far as that shows without a GPU."""

import warnings
from unittest import mock

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import tpcompile
from tests.support.checks import assert_close, compiled, sharded_copy
from tests.support.pool import extended, on_ranks
from tpcompile.compat import collectives
from tpcompile.compiler.ir.result import CompileResult
from tpcompile.compiler.overlap.cuda_graphs import can_overlap
from tpcompile.integrations.transformers import generation
from tpcompile.testing.families import batch_for, hugging_face

capturing = torch._inductor.config.patch({"triton.cudagraphs": True})
STEPS = dict(max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True)


@pytest.mark.parametrize("captured, on_host", [(True, True), (True, False), (False, True)])
def test_nothing_is_in_flight_where_a_capture_ends(captured, on_host):
    def step(x, scale):
        return collectives.wait_tensor(collectives.all_reduce(x, "sum", "group")), scale.sin()

    inputs = torch.empty(4, device="meta"), torch.empty((), device="cpu" if on_host else "meta")
    graph, report = make_fx(step, tracing_mode="fake")(*inputs).graph, CompileResult()
    with torch._inductor.config.patch({"triton.cudagraphs": captured}):
        assert can_overlap(graph, report) == (not (captured and on_host))
    assert ["ends at aten.sin" in note.reason for note in report.declined] == [True] * (captured and on_host)


def llama_pair():
    reference = hugging_face("llama", num_hidden_layers=1)
    plan = {"*.[qkv]_proj": "colwise", "*.o_proj": "rowwise"}
    return sharded_copy(reference, plan), reference, batch_for("llama", length=5)["input_ids"]


def stays_put(tensor):
    return torch._dynamo.utils.get_static_address_type(tensor) is not None


@pytest.mark.parametrize("cache", [extended("static"), extended("allocated"), extended("dynamic")])
@on_ranks(2)
def test_only_steps_that_update_a_cache_in_place_are_captured(cache):
    model, reference, prompt = llama_pair()
    model.forward, before = compiled(model.forward), len(tpcompile.reports())
    how = STEPS | {"use_cache": True}
    expected = reference.generate(prompt, **how)
    if cache != "dynamic":
        how["past_key_values"] = transformers.StaticCache(model.config, 8)
    if cache == "allocated":
        batch, heads, _, head_size = expected.past_key_values.layers[0].keys.shape
        how["past_key_values"].early_initialization(batch, heads, head_size, torch.float32, "cpu")
    with capturing:
        got = model.generate(prompt, **how)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))
    prompts, *steps = [
        any(note.name == "cuda_graphs" for note in report.declined) for report in tpcompile.reports()[before:]
    ]
    assert prompts and set(steps) == {cache == "dynamic"}
    layer = got.past_key_values.layers[0].inner
    assert stays_put(layer.keys.shard) and stays_put(layer.values.shard)


@pytest.mark.parametrize("family", ["llama", extended("t5")])
@on_ranks(2)
def test_generate_compiles_a_model_that_the_user_did_not(family):
    reference, batch = hugging_face(family, num_hidden_layers=1), batch_for(family, length=5)
    model, how = sharded_copy(reference, example_inputs=batch), STEPS | {"use_cache": True}
    # With no C++ compiler it runs op by op, which also compiles sooner.
    with warnings.catch_warnings(), mock.patch.object(generation, "find_compiler", lambda: None):
        warnings.filterwarnings("error", "A split .* runs uncompiled")
        got, want = (each.generate(batch["input_ids"], **how).logits for each in (model, reference))
    assert_close(torch.stack(got), torch.stack(want))
    assert "forward" not in vars(model)
