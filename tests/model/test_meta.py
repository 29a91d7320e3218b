"""A model built on `meta` is sharded, then loaded or initialised, and written back."""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import tpcompile
from bench import memory
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    grid,
    sharded_copy,
    tp_mesh,
    whole,
)
from tests.support.models import PLAN, Tower
from tests.support.pool import on_ranks
from tests.support.state import assert_same_values, on_meta, one_layer, with_fsdp
from tpcompile import ShardingError
from tpcompile.testing.families import FAMILIES, batch_for

BY_DEFAULT = ("llama", "mixtral")  # tied weights; weights that are converted on the way


def saved(model, folder, **how):
    if dist.get_rank() == 0:
        model.save_pretrained(folder, **how)
    dist.barrier()
    return folder


def uninitialized(family, mesh=None, **changes):
    model = on_meta(one_layer, family, **changes)
    return tpcompile.parallelize(model, mesh or tp_mesh(), example_inputs=batch_for(family))


def stored(folder):
    return {key: t for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


def assert_same_files(folder, original):
    got, want = stored(folder), stored(original)
    assert got.keys() == want.keys()
    assert all(got[key].dtype == t.dtype and torch.equal(got[key], t) for key, t in want.items())


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in BY_DEFAULT else pytest.mark.extended) for f in FAMILIES]
)
@on_ranks(2)
def test_a_checkpoint_is_loaded_and_written_back(family, tmp_path):
    reference = one_layer(family, attention="eager")
    original, copied = saved(reference, tmp_path / "original", max_shard_size="40KB"), tmp_path / "copy"
    model = tpcompile.materialize(uninitialized(family, attention="eager"), original)
    assert_same_values(model, reference)
    assert len(list(model.parameters())) == len(list(reference.parameters()))
    for size in ("1GB", "40KB", "1GB"):  # each save replaces the one before
        model.save_pretrained(copied, max_shard_size=size)
        assert_same_files(copied, original)
        assert (copied / "model.safetensors.index.json").exists() == (size == "40KB")
        assert_same_values(type(reference).from_pretrained(copied), reference)
        dist.barrier()


@on_ranks(2)
def test_a_base_models_checkpoint_in_another_dtype(tmp_path):
    reference = one_layer("gpt2").bfloat16()
    model = tpcompile.materialize(uninitialized("gpt2"), saved(reference.transformer, tmp_path))
    assert model.lm_head.weight is model.transformer.wte.weight
    model.bfloat16().save_pretrained(tmp_path / "copy")
    assert_same_values(type(reference).from_pretrained(tmp_path / "copy"), reference)
    assert_same_values(model.float(), reference.float())


@on_ranks(4)
def test_loading_and_saving_under_fsdp(tmp_path):
    reference, batch = one_layer("llama", intermediate_size=75), batch_for("llama")
    model = with_fsdp(uninitialized("llama", grid()["tp"], intermediate_size=75))
    tpcompile.materialize(model, saved(reference, tmp_path / "original"))
    assert_trains_alike(model, model, reference, batch)
    model.save_pretrained(tmp_path / "copy")
    assert_same_files(tmp_path / "copy", tmp_path / "original")
    assert json.loads((tmp_path / "copy/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


@on_ranks(2)
def test_no_rank_holds_the_whole_model(tmp_path):
    found = memory.measure(
        tp_mesh(), dict(hidden_size=512, intermediate_size=1024, num_hidden_layers=10), tmp_path
    )
    *ours, whole_first = (peak / found["model_bytes"] for peak in found["peak_bytes"].values())
    assert all(0.45 < share < 0.9 for share in ours), ours  # half, and what the allocator keeps
    assert whole_first > 1


class Odd(Tower):
    """With initialisation that DTensor alone gets wrong."""

    def __init__(self):
        super().__init__(depth=1, hidden=33, bias=True)
        self.table = nn.Embedding(5, 3, padding_idx=4)
        self.gain = nn.Parameter(torch.empty(7, 6))
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril(), persistent=False)

    def fill(self):
        nn.init.trunc_normal_(self.gain, a=-1, b=1)
        first = self.gain.data[:3]
        self.gain.data *= 2
        first.uniform_()
        nn.init.orthogonal_(self.blocks[0].up.weight)
        self.blocks[0].q.weight.data = torch.randn(64, 64)
        self.blocks[0].down.weight[:, 20] = 1
        self.mask.copy_(torch.ones(3, 3).tril())


ODD_PLAN = PLAN | {"table": "rowwise", "gain": ("tp", None)}


@pytest.mark.parametrize("fsdp", [False, True])
@on_ranks(4)
def test_initialisation_gives_the_values_of_one_process(fsdp):
    reference = Odd()
    with torch.no_grad():
        reference.fill()
    model = tpcompile.parallelize(on_meta(Odd), grid()["tp"] if fsdp else tp_mesh(), ODD_PLAN)
    model = with_fsdp(model) if fsdp else model
    with pytest.raises(ShardingError, match="Nothing gives values to gain, mask"):
        tpcompile.materialize(model)
    optimizer = torch.optim.SGD(model.parameters())
    torch.manual_seed(dist.get_rank())
    tpcompile.materialize(model, init=Odd.fill)
    assert_same_values(model, reference)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())


@pytest.mark.quick
@pytest.mark.parametrize("route", ["apply", "reset_parameters", "nn.init"])
@on_ranks(2)
def test_initialisation_after_to_empty(route):
    def fill(layer):
        nn.init.normal_(layer.weight)
        if route != "nn.init":
            nn.init.zeros_(layer.weight.data[4])

    reference = nn.Embedding(5, 3, padding_idx=None if route == "nn.init" else 4)
    model = tpcompile.parallelize(on_meta(nn.Embedding, 5, 3, 4), tp_mesh(), {"weight": ("tp", None)})
    torch.manual_seed(dist.get_rank())
    routes = {"apply": lambda m: m.apply(fill), "reset_parameters": lambda m: m.reset_parameters()}
    routes.get(route, fill)(model.to_empty(device="cpu"))
    assert_same_values(model, reference)


@pytest.mark.parametrize("route", ["materialize", "to_empty"])
@on_ranks(2)
def test_a_hugging_face_model_is_initialised(route):
    model, reference = uninitialized("llama"), one_layer("llama")
    if route == "materialize":
        tpcompile.materialize(model)
    else:
        model.to_empty(device="cpu")
        assert torch.equal(model.model.rotary_emb.inv_freq, reference.model.rotary_emb.inv_freq)
        model.init_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.rotary_emb.inv_freq, reference.model.rotary_emb.inv_freq)
    weight = whole(model.model.layers[0].mlp.up_proj.weight)
    assert abs(weight.std() - 0.02) < 0.002
    assert len(weight.unique(dim=0)) == len(weight)
    assert route == "to_empty" or not whole(model.lm_head.weight)[0].any()  # the padding token's


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.register_buffer("scale", torch.arange(5), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.quick
@pytest.mark.parametrize("compile_it", [False, True])
@on_ranks(2)
def test_a_model_with_no_values_refuses_to_run(compile_it):
    reference, x = Scaled(), torch.randn(2, 4)
    model = copy.deepcopy(tpcompile.parallelize(on_meta(Scaled), tp_mesh(), {"weight": ("tp", None)}))
    run = compiled(model) if compile_it else model
    with pytest.raises(ShardingError, match=r"still on the meta device: weight.*materialize"):
        run(x)
    model.to_empty(device="cpu").load_state_dict(reference.state_dict())
    with pytest.raises(ShardingError, match="buffers with no values: scale"):
        run(x)
    model.scale.copy_(reference.scale)
    assert_close(run(x), reference(x))
    assert torch.equal(model.to_empty(device="cpu").scale, reference.scale)


def edited(folder, name, change):
    state = Tower(depth=1).state_dict()
    change(state)
    if dist.get_rank() == 0:
        save_file(state, folder / name)
    dist.barrier()
    return folder / name


@on_ranks(2)
def test_checkpoints_that_do_not_fit_are_refused(tmp_path):
    model = on_meta(Tower, depth=1)
    model.blocks[0].up.weight = model.blocks[0].gate.weight
    with pytest.raises(ShardingError, match="Call parallelize first"):
        tpcompile.materialize(model)
    tpcompile.parallelize(model, tp_mesh(), PLAN)
    q, up = "blocks.0.q.weight", "blocks.0.up.weight"
    truncated = edited(tmp_path, "truncated.safetensors", len)
    os.truncate(truncated, 5000)
    for path, message in [
        (tmp_path / "nobody/model", "no checkpoint at"),
        (truncated, "Cannot read"),
        (edited(tmp_path, "a.safetensors", len), "ties blocks.0.gate.weight to blocks.0.up.weight"),
        (edited(tmp_path, "b.safetensors", lambda s: s.update({up: s[up][1:]})), r"shape \[79, 64\]"),
        (edited(tmp_path, "c.safetensors", lambda s: s.update({up: s[up].char()})), "quantization"),
        (edited(tmp_path, "d.safetensors", lambda s: (s.pop(up), s.update(Q=s.pop(q)))), f"lacks {q}"),
        (tmp_path, "holds 5 safetensors checkpoints"),
    ]:
        with pytest.raises(ShardingError, match=message):
            tpcompile.materialize(model, path)
        assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.warns(UserWarning, match="no use for Q"):
        tpcompile.materialize(model, tmp_path / "d.safetensors", strict=False)
    state = load_file(tmp_path / "d.safetensors")
    assert torch.equal(whole(model.blocks[0].up.weight), state["blocks.0.gate.weight"])
    assert 0 < whole(model.blocks[0].q.weight).abs().max() <= 1 / 8
    with pytest.raises(ShardingError, match="nothing to initialise"):
        tpcompile.materialize(model)


@on_ranks(2)
def test_a_save_that_fails_raises_on_every_rank(tmp_path):
    with pytest.raises(ShardingError, match="no values to save"):
        uninitialized("llama").save_pretrained(tmp_path)
    model = copy.deepcopy(sharded_copy(one_layer("llama")))
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        model.save_pretrained(tmp_path / "file")
    with pytest.raises(ShardingError, match="only to a folder"):
        model.save_pretrained(tmp_path, distributed_checkpoint=True)
