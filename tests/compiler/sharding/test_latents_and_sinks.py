"""Latent attention and attention with sinks cost a layer two all-reduces in forward, as a Llama's does."""

import pytest
import torch
import transformers
from torch import nn

import tpcompile
from tests.compiler.fusion.support import both_ways, kernels
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    last_report,
    observed,
    planned,
    sharded_copy,
)
from tests.support.pool import extended, on_ranks
from tpcompile.testing.families import batch_for, hugging_face
from tpcompile.tools.explain.dry_run import fake_mesh

LATENT = dict(q_lora_rank=24, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16)
LATENT |= dict(num_key_value_heads=4)
DENSE = LATENT | dict(first_k_dense_replace=1)
MODELS = {
    "deepseek_v3": ("deepseek_v3", "sdpa", DENSE),
    "no query latent": ("deepseek_v3", "eager", DENSE | dict(q_lora_rank=None)),
    "deepseek_v2": ("deepseek_v2", "sdpa", DENSE),
    "minicpm3": ("minicpm3", "sdpa", LATENT),
    "gpt_oss": ("gpt_oss", "eager", dict(num_key_value_heads=2, head_dim=16, sliding_window=4)),
}
# Two for the layer and one for the embedding, and the gather of the logits.
FORWARD = {"all_reduce": 3, "all_gather": 1}


class DenseForExperts(nn.Sequential):
    def forward(self, x):
        return super().forward(x), None


def one_layer(name):
    family, attention, changes = MODELS[name]
    model = hugging_face(family, attention, num_hidden_layers=1, **changes)
    if family == "gpt_oss":
        model.model.layers[0].mlp = DenseForExperts(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 64))
        nn.init.normal_(model.model.layers[0].self_attn.sinks)
    return model


@pytest.mark.parametrize("name", ["deepseek_v3", *map(extended, list(MODELS)[1:])])
@on_ranks(2)
def test_training_with_the_kernels(name):
    reference, batch = one_layer(name), batch_for(name)
    model = sharded_copy(reference, example_inputs=batch)
    assert_trains_alike(compiled(model, kernels="triton"), model, reference, batch)
    assert {kind: count for (phase, kind), count in planned().items() if phase == "forward"} == FORWARD
    assert sum(count for (phase, _), count in planned().items() if phase == "backward") == 3
    assert both_ways("attention") <= set(kernels()) and not last_report().fallbacks


@pytest.mark.extended
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
@on_ranks(2)
def test_decoding_with_a_cache(name, is_static):
    reference, ids = one_layer(name), batch_for(name)["input_ids"]
    run = compiled(sharded_copy(reference, example_inputs=batch_for(name)), kernels="triton")
    ours, theirs = (
        transformers.StaticCache(reference.config, 12) if is_static else transformers.DynamicCache()
        for _ in range(2)
    )

    def step(tokens):
        got = run(tokens, past_key_values=ours, use_cache=True).logits
        assert_close(got, reference(tokens, past_key_values=theirs, use_cache=True).logits)

    with torch.no_grad():
        for tokens in ids.split([7, 1, 1], 1):
            assert observed(lambda tokens=tokens: step(tokens)) == FORWARD
    assert "attention_decode" in kernels()


class Bottleneck(nn.Module):
    def __init__(self, is_residual):
        super().__init__()
        self.down, self.is_residual = nn.Linear(64, 24), is_residual
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 256), nn.ReLU(), nn.Linear(256, 24))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.down(x)
        for block in self.blocks:
            x = x + block(x) if self.is_residual else block(x)
        return x


@pytest.mark.parametrize("is_residual", [False, True])
def test_a_projection_stays_whole_if_it_makes_a_latent_and_not_the_residual_stream(is_residual):
    with fake_mesh({"tp": 2}) as mesh:
        model = tpcompile.parallelize(Bottleneck(is_residual), mesh, example_inputs=(torch.randn(3, 64),))
        assert model.down.weight.placements[0].is_shard() == is_residual


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", dict(num_key_value_heads=1)),
        extended("deepseek_v32", DENSE | dict(index_n_heads=2, index_head_dim=16, index_topk=4)),
    ],
)
@on_ranks(2)
def test_keys_that_all_heads_share_are_not_gathered(family, changes):
    reference, batch = hugging_face(family, num_hidden_layers=1, **changes), batch_for(family)
    model = sharded_copy(reference, example_inputs=batch)
    assert_trains_alike(compiled(model), model, reference, batch)
    gathers = [each.cause for each in last_report().collectives if each.kind == "all_gather"]
    assert not [cause for cause in gathers if "k_proj" in cause or ".wk " in cause]
    if family == "qwen2":
        assert {kind: count for (phase, kind), count in planned().items() if phase == "forward"} == FORWARD


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 4, bias=False)
        self.mlp = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False))

    def forward(self, x):
        return self.mlp(x) * self.gate(x).softmax(-1)[:, :1]


def test_equal_layers_get_equal_plans_where_only_some_small_weights_could_stay_whole():
    model = nn.Sequential(*(Gated() for _ in range(16)))
    with fake_mesh({"tp": 2}) as mesh:
        tpcompile.parallelize(model, mesh, example_inputs=(torch.randn(3, 64),))
    assert len({layer.gate.weight.placements for layer in model}) == 1
