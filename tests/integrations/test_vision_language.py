"""Vision-language models have graph breaks, and `generate()` runs their towers outside forward."""

import contextlib
import warnings

import pytest
import torch
import transformers
from torch import nn

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    observed,
    sharded_copy,
    train_step,
)
from tests.support.pool import on_ranks
from tpcompile.testing.families import hugging_face
from tpcompile.tools.explain.dry_run import fake_mesh

from .vision_models import CONFIGS, prompt, vision_model


@contextlib.contextmanager
def gathering_no_weight():
    before = len(tpcompile.reports())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A split .* runs uncompiled")
        yield
    reports = tpcompile.reports()[before:]
    assert not [note for report in reports for note in report.fallbacks]
    assert not [
        each for report in reports for each in report.collectives if each.cause.startswith("a weight ")
    ]


def check_training(model, reference, batch):
    batch = batch | {"labels": batch["input_ids"], "use_cache": False}
    model.zero_grad(), reference.zero_grad()
    assert_close(train_step(model, batch), train_step(reference, batch))
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        if theirs.grad is not None or ours.grad is not None:  # a graph's unused output sends back zeros
            assert_close(ours.grad, torch.zeros_like(theirs) if theirs.grad is None else theirs.grad, name)


def check_generation(model, reference, batch):
    how = dict(max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert_close(*(torch.stack(each.generate(**batch, **how).logits) for each in (model, reference)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("meta", marks=pytest.mark.extended)])
def test_a_tower_with_windows_is_planned(device):
    with fake_mesh({"tp": 2}) as mesh:
        with torch.device(device):
            model = vision_model("qwen2_5_vl")
        plan = tpcompile.infer_plan(model, mesh, example_inputs=prompt("qwen2_5_vl", (4, 4), (4, 8)))
    for first, second in ("attn.qkv", "attn.proj"), ("mlp.up_proj", "mlp.down_proj"):
        rows, columns = (plan[f"model.visual.blocks.*.{name}.weight"] for name in (first, second))
        assert rows[0].startswith("tp") and columns == (None, "tp")


TWO_IMAGES = [(4, 8), (2, 4)]
CASES = {f"{family}, two images": (family, [TWO_IMAGES]) for family in CONFIGS}
CASES |= {f"{family}, in turn": (family, [[(4, 4)], TWO_IMAGES, []]) for family in ("llava", "qwen2_5_vl")}


@pytest.mark.extended
@pytest.mark.parametrize("check", [check_training, check_generation])
@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_images_need_not_be_like_the_examples(case, check):
    family, batches = CASES[case]
    reference = vision_model(family)
    model = sharded_copy(reference, example_inputs=prompt(family, (4, 4)))
    weights = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)]
    assert all(weight.to_local().shape != weight.shape for weight in weights)
    model.forward = compiled(model.forward, fullgraph=False)
    with gathering_no_weight():
        for grids in batches:
            check(model, reference, prompt(family, *grids))


@on_ranks(2)
def test_generate_compiles_a_layer_that_it_calls_outside_forward():
    class Captioner(transformers.LlamaForCausalLM):
        def generate(self, pixels, **arguments):
            return super().generate(inputs_embeds=self.tower(pixels), **arguments)

    reference = Captioner(hugging_face("llama", num_hidden_layers=0).config).eval()
    reference.tower = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, reference.config.hidden_size))
    model = sharded_copy(reference, {"tower.0": "colwise", "tower.1": "rowwise"})
    model.forward, pixels = compiled(model.forward), torch.randn(1, 3, 4)
    how = dict(max_new_tokens=1, use_cache=False)
    with gathering_no_weight():
        assert torch.equal(model.generate(pixels, **how), reference.generate(pixels, **how))


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.heads = nn.Linear(8, 16), nn.ModuleList(nn.Linear(16, size) for size in (2, 4, 6))

    def forward(self, x, lengths):
        x = self.up(x)
        x = torch.cat([each.softmax(0) for each in x.split(lengths.tolist())])
        return torch.cat([head(x) for head in self.heads], 1)


@on_ranks(2)
def test_layers_stay_compiled_past_the_recompile_limit():
    reference = Windows()
    model = sharded_copy(reference, {"up": "colwise", "heads.*": "rowwise"})
    run = compiled(model, fullgraph=False)
    with torch._dynamo.config.patch(recompile_limit=2), gathering_no_weight():
        for lengths in ([2, 4], [2, 2, 2], [1, 1, 2, 2]):
            inputs = {"x": torch.randn(6, 8), "lengths": torch.tensor(lengths)}
            assert_trains_alike(run, model, reference, inputs)
        assert observed(lambda: run(**inputs)) == {"all_gather": 1, "all_reduce": 3}
