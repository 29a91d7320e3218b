"""`data_parallel` and `fully_shard`: one process's results, for a share of its work and memory."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    assert_trains_alike,
    compiled,
    last_report,
    observed,
    planned,
    products,
    train_step,
)
from tests.support.models import Tower
from tests.support.pool import extended, on_devices, on_ranks
from tests.support.profiling import profile_step
from tpcompile.testing.families import FAMILIES, batch_for, hugging_face

from .support import check_roles, kept_bytes, kinds, mesh_of, share_held, with_roles


@pytest.mark.parametrize(("axis", "batch"), [("dp", 4), ("fsdp", 3), extended("dp", 3), extended("dp", 1)])
@on_devices(2)
def test_each_replica_does_its_share(axis, batch):
    reference = Tower(bias=True)
    inputs = reference.inputs(batch)
    model, run = check_roles(reference, inputs, {axis: 2})
    assert share_held(model) == (0.5 if axis == "fsdp" else 1)
    assert observed(lambda: train_step(run, inputs)).total() == planned().total()
    work = torch.tensor(products(lambda: train_step(run, inputs)))
    dist.all_reduce(work)
    assert work == products(lambda: train_step(reference, inputs))


@pytest.mark.parametrize("family", [x if x == "llama" else extended(x) for x in FAMILIES])
@on_devices(2)
def test_a_family_moves_only_weights_and_results(family):
    inputs = batch_for(family, batch=4)
    check_roles(hugging_face(family, "eager" if family == "gemma2" else "sdpa"), inputs, {"fsdp": 2})
    assert "all_to_all" not in kinds()
    assert len(kinds()) <= 10, [c.cause for c in last_report().collectives]


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0)

    def forward(self, x):
        return self.layer(x)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().mean((2, 3)))


@on_devices(2)
def test_the_batch_need_not_come_first():
    check_roles(SequenceFirst(), {"x": torch.randn(6, 4, 32)}, {"dp": 2})
    assert (kinds(phase="forward"), set(kinds(phase="backward"))) == (["all_gather"], {"all_reduce"})


@on_devices(2)
def test_statistics_are_those_of_the_whole_batch():
    reference = Convolutional()
    model, _ = check_roles(reference, {"x": torch.randn(5, 3, 6, 6)}, {"fsdp": 2}, tolerance=1e-4)
    assert_close(model.norm.running_var, reference.norm.running_var)


@pytest.mark.parametrize("options", [{}, extended({"codegen": "inductor", "transport": "auto"})])
@on_devices(2)
def test_batches_that_change(options):
    reference = Tower(depth=1)
    model = with_roles(reference, reference.inputs(), {"fsdp": 2})
    run = compiled(model, **options)
    for batch, length in [(4, 6), (5, 7), (2, 3)]:  # the gradients accumulate
        assert_trains_alike(run, model, reference, reference.inputs(batch, length))


@on_devices(2)
def test_a_replica_may_pass_its_own_rows():
    reference, batch = hugging_face("llama"), batch_for("llama", batch=4)
    model, mesh = with_roles(reference, batch, {"fsdp": 2}), mesh_of(fsdp=2)
    own = {k: DTensor.from_local(x.chunk(2)[dist.get_rank()], mesh, [Shard(0)]) for k, x in batch.items()}
    loss, want = compiled(lambda **batch: model(**batch).loss)(**own), reference(**batch).loss
    assert_close(loss, want)
    loss.backward(), want.backward()
    assert_gradients_close(model, reference)


@on_devices(2)
def test_plain_inputs_must_be_the_whole_batch():
    reference = Tower(depth=1)
    run = compiled(with_roles(reference, reference.inputs(), {"dp": 2}))
    with pytest.raises(tpcompile.ShardingError, match="disagree on the values"):
        train_step(run, {"x": torch.randn(2, 4, 64) + dist.get_rank()})


@on_ranks(2)
def test_weights_are_gathered_ahead_freed_and_gathered_again():
    reference = Tower(heads=8, kv_heads=8, head_size=32, hidden=512, depth=6)
    inputs, weights = reference.inputs(2, 4), sum(p.nbytes for p in reference.parameters())
    inputs["x"].requires_grad_(False)
    model, run = check_roles(reference, inputs, {"fsdp": 2})
    moved = dict.fromkeys(planned(), 0)
    for c in last_report().collectives:
        moved[c.phase, c.kind] += c.bytes
    assert moved.keys() == {
        ("forward", "all_gather"),
        ("backward", "all_gather"),
        ("backward", "reduce_scatter"),
    }
    assert all(size == pytest.approx(weights, rel=0.01) for size in moved.values())
    backward = kinds(phase="backward")
    assert len(backward) <= 5 * 6, "buckets"
    assert backward[:2] == ["all_gather"] * 2 and "reduce_scatter" in backward[:4]
    assert kept_bytes(lambda: run(**inputs), model) < weights / 20
    with torch.no_grad():
        run(**inputs)
        assert profile_step(lambda: run(**inputs).sum().item() and None).peak < 0.75 * weights


@on_ranks(2)
def test_under_autocast_weights_travel_in_16_bits_and_gradients_in_32():
    reference = nn.Sequential(nn.Linear(64, 128, bias=False), nn.ReLU(), nn.Linear(128, 64, bias=False))
    x, elements = torch.randn(4, 8, 64), 2 * 64 * 128
    model = with_roles(reference, (x,), {"fsdp": 2})
    with torch.autocast("cpu", torch.bfloat16):
        got, want = compiled(lambda: model(x).float().square().mean())(), reference(x).float().square().mean()
    got.backward(), want.backward()
    assert_gradients_close(model, reference, tolerance=1e-2)
    sizes = {(c.phase, c.kind): c.bytes for c in last_report().collectives}
    assert (sizes["forward", "all_gather"], sizes["backward", "reduce_scatter"]) == (
        2 * elements,
        4 * elements,
    )


@pytest.mark.parametrize(
    ("sizes", "how"),
    [
        ({"dp": 2, "fsdp": 2}, {}),
        extended({"fsdp": 2, "tp": 2}, {"sequence_parallel": True}),
        extended({"tp": 2, "fsdp": 2}, {}),
        extended({"dp": 2, "tp": 2}, {}),
        extended({"a": 2, "b": 2}, {"fully_shard": ("a", "b")}),
        extended({"fsdp": 2, "cp": 2}, {"fully_shard": ("fsdp", "cp")}),
        extended({"fsdp": 4}, {}),
    ],
)
@on_devices(4)
def test_two_axes(sizes, how):
    reference = Tower(bias=True, depth=1)
    model, _ = check_roles(reference, reference.inputs(5), sizes, **how)
    assert share_held(model) < (0.51 if "dp" in sizes else 0.26)
    if sizes.keys() == {"dp", "fsdp"}:  # the replicas sum only their shards
        last = {c.kind: c for c in last_report().collectives if c.phase == "backward"}
        assert (last["reduce_scatter"].axis, last["all_reduce"].axis) == ("fsdp", "dp")
        assert 2 * last["all_reduce"].bytes == last["reduce_scatter"].bytes


class Broken(Tower):
    def forward(self, x):
        x = self.blocks[0](x)
        torch._dynamo.graph_break()
        return self.blocks[1](x)


@pytest.mark.parametrize("axis", ["fsdp", extended("dp"), extended("cp")])
@on_devices(2)
def test_each_graph_finds_its_batch(axis):
    reference = Broken()
    inputs = reference.inputs()
    _, run = check_roles(reference, inputs, {axis: 2}, {"fullgraph": False})
    assert 2 * products(lambda: train_step(run, inputs)) == products(lambda: train_step(reference, inputs))


@pytest.mark.parametrize("order", ["before", extended("after")])
@on_devices(2)
def test_lora(order):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    base, batch = hugging_face("llama"), batch_for("llama")
    reference = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config))
    if order == "before":
        model = with_roles(reference, batch, {"fsdp": 2})
    else:
        model = peft.get_peft_model(with_roles(base, batch, {"fsdp": 2}), config)
        model.load_state_dict(reference.state_dict())
    assert_trains_alike(compiled(model), model, reference, batch)
    assert share_held(model) == 0.5
    summed = sum(c.bytes for c in last_report().collectives if c.kind == "reduce_scatter")
    assert summed == sum(p.nbytes for p in reference.parameters() if p.requires_grad)


@pytest.mark.extended
@pytest.mark.parametrize("sizes", [{"fsdp": 2}, {"dp": 2}, {"cp": 2}])
@on_devices(2)
def test_generation(sizes):
    reference, ids = hugging_face("llama", use_cache=True), batch_for("llama")["input_ids"]
    model = with_roles(reference, {"input_ids": ids}, sizes)
    model.forward = compiled(model.forward, fullgraph=False)
    settings = dict(max_new_tokens=3, do_sample=False, attention_mask=torch.ones_like(ids))
    assert torch.equal(model.generate(ids, **settings), reference.generate(ids, **settings))
