"""A model that Hugging Face's `tp_plan` sharded: DTensors in training, and `dist.all_reduce` in inference."""

import os
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.checks import assert_close, compiled, planned, train_step
from tests.support.pool import on_ranks

from .support import assert_report_is_true, assert_same_gradients, tokens, transports


def loaded_both_ways(family, **changes):
    import transformers

    sizes = dict(vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=1, pad_token_id=0)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    config = transformers.AutoConfig.for_model(family, **sizes | heads | changes)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    launcher = {"LOCAL_RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, launcher):
        reference.save_pretrained(folder)
        dist.broadcast_object_list(first := [folder])
        model = transformers.AutoModelForCausalLM.from_pretrained(first[0], tp_plan="auto")
        dist.barrier()
    return model, reference


@pytest.mark.parametrize(
    ("family", "codegen", "changes"),
    [
        ("llama", "eager", {}),
        pytest.param("llama", "inductor", {"tie_word_embeddings": True}, marks=pytest.mark.extended),
        pytest.param("qwen2", "eager", {"vocab_size": 51}, marks=pytest.mark.extended),
    ],
)
@on_ranks(2)
def test_a_tp_plan_trains_and_infers(family, codegen, changes):
    model, reference = loaded_both_ways(family, **changes)
    run, inputs = (
        compiled(model, codegen=codegen, transport="auto"),
        {"input_ids": tokens(), "use_cache": False},
    )
    labelled = inputs | {"labels": inputs["input_ids"]}
    assert_close(train_step(run, labelled), train_step(reference, labelled))
    assert_same_gradients(model, reference)
    assert planned()["backward", "all_reduce"] == 2 + 1  # and the head's
    assert_report_is_true(lambda: train_step(run, labelled))
    with torch.no_grad():
        assert_close(run(**inputs).logits, reference(**inputs).logits)
        assert_report_is_true(lambda: run(**inputs))
    assert planned()["forward", "all_reduce"] >= 2 and transports() == {"peer"}


@pytest.mark.extended
@on_ranks(2)
def test_a_tp_plan_generates():
    model, reference = loaded_both_ways("llama")
    model.forward = compiled(model.forward, fullgraph=False, transport="auto")
    prompt, how = tokens(1, 5), {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    got, want = (torch.stack(each.generate(prompt, **how).logits) for each in (model, reference))
    assert_close(got, want)
    assert transports() == {"peer"}
