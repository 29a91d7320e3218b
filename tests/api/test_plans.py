"""Inferring, printing, saving and editing plans."""

import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from torch.nn import functional as F

import tpcompile
from tests.support.checks import check_model, grid, planned, sharded_copy, tp_mesh
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tpcompile import Plan, ShardingError
from tpcompile.testing.families import batch_for, hugging_face


def split_entries(plan):
    return {key: spec for key, spec in plan.items() if any(spec)}


@pytest.mark.parametrize("given", [None, {"blocks.*.down": "rowwise"}], ids=str)
@on_ranks(2)
def test_the_inferred_plan_is_megatrons(given):
    model = Tower(bias=True)
    inferred = tpcompile.infer_plan(model, tp_mesh(), given, example_inputs=model.inputs())
    assert inferred == tpcompile.plan_of(sharded_copy(model, PLAN))
    assert inferred["blocks.*.q.bias"] == ("tp",)
    assert inferred["blocks.*.out.bias"] == (None,)


@on_ranks(2)
def test_given_entries_win_over_inference():
    model, given = Tower(), {"blocks.0.up": "replicate", "blocks.1.out": "colwise"}
    plan = tpcompile.infer_plan(model, tp_mesh(), given, example_inputs=model.inputs())
    assert (plan["blocks.0.up.weight"], plan["blocks.1.up.weight"]) == ((None, None), ("tp", None))
    assert (plan["blocks.0.out.weight"], plan["blocks.1.out.weight"]) == ((None, "tp"), ("tp", None))
    check_model(model, model.inputs(), plan)


class Anonymous(nn.Module):
    """Bare parameters with misleading names, einsums, and q, k and v packed as [3, heads, size]."""

    def __init__(self):
        super().__init__()
        shapes = {"down": (32, 96), "q": (4, 8, 32), "out": (32, 64), "up": (32, 64)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 6))

    def forward(self, x):
        q, k, v = (x @ self.down).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        weights = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
        x = x + torch.einsum("bhqd,hdw->bqw", weights @ v, self.q)
        return x + F.linear(F.gelu(x @ self.out), self.up)


@on_ranks(2)
def test_inference_reads_dataflow_and_not_names():
    inputs = {"x": torch.randn(2, 5, 32, requires_grad=True)}
    plan = tpcompile.plan_of(check_model(Anonymous(), inputs, example_inputs=inputs))
    packed = (None, "tp/4x8+4x8+4x8")
    assert plan == {"down": packed, "q": ("tp", None, None), "out": (None, "tp"), "up": (None, "tp")}
    assert planned() == {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 2}


@on_ranks(2)
def test_torchs_own_transformer_layer():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    plan = split_entries(tpcompile.infer_plan(layer, tp_mesh(), example_inputs=(torch.randn(2, 5, 32),)))
    assert plan["self_attn.in_proj_weight"] == ("tp/4x8+4x8+4x8", None)
    assert plan["linear1.weight"] == ("tp", None)
    assert plan["self_attn.out_proj.weight"] == plan["linear2.weight"] == (None, "tp")


@on_ranks(2)
def test_a_model_on_the_meta_device_can_be_planned():
    with torch.device("meta"):
        model = hugging_face("llama", hidden_size=8192, intermediate_size=28672, vocab_size=128256)
    plan = tpcompile.infer_plan(model, tp_mesh(), example_inputs=batch_for("llama"))
    assert len(split_entries(plan)) == 8
    assert plan["model.embed_tokens.weight"] == ("tp", None)


@on_ranks(2)
def test_every_way_to_write_an_entry():
    ways = {
        "blocks.*.q": ColwiseParallel(),
        "blocks.*.k.weight": "colwise",
        "blocks.*.v": [Shard(0)],
        "blocks.*.out": RowwiseParallel(),
        "*.gate.weight": (0, None),
        "*.up": (("tp",), None),
        "*.down.weight": Shard(-1),
        "*_norm": [Replicate()],
    }
    assert tpcompile.plan_of(sharded_copy(Tower(), ways)) == tpcompile.plan_of(sharded_copy(Tower(), PLAN))


@on_ranks(2)
def test_the_sequence_parallel_style_turns_it_on():
    model = Tower(depth=1)
    check_model(model, model.inputs(), PLAN | {"*_norm": SequenceParallel()})
    assert planned()["forward", "reduce_scatter"] == 2


@on_ranks(4)
def test_a_plan_survives_a_file():
    given = {
        "blocks.0.up.weight": (("tp", "dp"), None),
        "blocks.*.down.weight": ("dp", "tp"),
        "*.q": "colwise",
    }
    plan = tpcompile.plan_of(sharded_copy(Tower(), given, grid()))
    assert plan["blocks.0.up.weight"] == (("tp", "dp"), None)
    assert "blocks.*.q.weight" in str(plan)
    with tempfile.TemporaryDirectory() as folder:
        plan.save(Path(folder, "plan.json"))
        loaded = Plan.load(Path(folder, "plan.json"))
    assert loaded == plan == tpcompile.plan_of(sharded_copy(Tower(), loaded, grid()))


def test_a_version_1_file_opens(tmp_path):
    text = '\ufeff{"version": 1,\r\n "plan": {"a.*": "colwise", "b.weight": [["tp", 0], null]}}'
    (tmp_path / "plan.json").write_text(text, "utf-8")
    assert Plan.load(tmp_path / "plan.json") == {"a.*": "colwise", "b.weight": (("tp", 0), None)}


@pytest.mark.parametrize(
    "text, match",
    [
        (None, "Cannot read"),
        ('{"version": 1, "plan": {"a": "colwise",}}', "line 1"),
        ('{"version": 1, "plan": {"a": "colwise", "a": "rowwise"}}', "'a' appears twice"),
        ('["a", "colwise"]', "not a plan"),
        ('{"version": 2, "plan": {}, "mesh": []}', "version 2"),
        ('{"version": 1, "plan": {"a": [1.5]}}', "Write a style"),
    ],
)
def test_bad_plan_files(tmp_path, text, match):
    if text is not None:
        (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ShardingError, match=match):
        Plan.load(tmp_path / "plan.json")
