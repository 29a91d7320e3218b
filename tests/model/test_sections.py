"""Fused weights and uneven heads are stored as they are computed, and still mean the one-device rows."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional as F

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    check_model,
    compiled,
    grid,
    last_report,
    planned,
    sharded_copy,
    tp_mesh,
    train_step,
)
from tests.support.pool import extended, on_ranks
from tpcompile import ShardingError
from tpcompile.testing.families import batch_for, hugging_face

PLAN = {"qkv": "colwise", "out": "rowwise", "gate_up": "colwise", "down": "rowwise"}
QKV = "tp/3x8+3x4+3x4"
LLAMAS = {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 2}


class Fused(nn.Module):
    """6 heads and 3 KV heads of 4 features, and an MLP of 7."""

    def __init__(self, packing="halves"):
        super().__init__()
        self.packing = packing
        self.qkv, self.out = nn.Linear(10, 48), nn.Linear(24, 10)
        self.gate_up, self.down = nn.Linear(10, 14), nn.Linear(7, 10)

    def forward(self, x):
        if self.packing == "halves":
            q, k, v = (part.unflatten(-1, (-1, 4)) for part in self.qkv(x).split([24, 12, 12], -1))
        elif self.packing == "views":
            heads = self.qkv(x).unflatten(-1, (-1, 4))
            q, k, v = heads[:, :, :6], heads[:, :, 6:9], heads[:, :, 9:]
        else:
            groups = self.qkv(x).unflatten(-1, (3, 4, 4))
            q, k, v = groups[:, :, :, :2].flatten(2, 3), groups[:, :, :, 2], groups[:, :, :, 3]
        mixed = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        both = self.gate_up(x)
        if self.packing == "interleaved":
            gate, up = both[..., ::2], both[..., 1::2]
        else:
            gate, up = (
                both.chunk(2, -1) if self.packing == "halves" else both.unflatten(-1, (2, 7)).unbind(-2)
            )
        return x + self.down(F.silu(gate) * up)


def inputs():
    return {"x": torch.randn(4, 5, 10, requires_grad=True)}


def assert_same_weights(model, reference):
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(got, want, name)


def shared(path):
    dist.broadcast_object_list(paths := [path])
    return paths[0]


def step(model, optimizer, x, run=None):
    optimizer.zero_grad()
    for _ in range(2):
        train_step(model if run is None else run, {"x": x})
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()


def adam(model, **how):
    return torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3, **how)


@pytest.mark.parametrize(
    "packing, is_inferred, qkv, gate_up",
    [
        ("halves", False, QKV, "tp/7x1+7x1"),
        extended("views", True, QKV, "tp/7x1+7x1"),
        ("interleaved", True, "tp/3x16", "tp/7x2"),
    ],
)
@on_ranks(2)
def test_a_fused_block_sends_what_a_llamas_does(packing, is_inferred, qkv, gate_up):
    how = {"example_inputs": inputs()} if is_inferred else {"plan": PLAN}
    plan = tpcompile.plan_of(check_model(Fused(packing), inputs(), **how))
    assert planned() == LLAMAS
    assert [plan[f"{name}.weight"] for name in ("qkv", "gate_up")] == [(qkv, None), (gate_up, None)]
    assert (plan["qkv.bias"], plan["out.weight"]) == ((qkv,), (None, "tp/3x8"))


@pytest.mark.extended
@pytest.mark.parametrize("roles", [None, {"fully_shard": "dp"}, {"sequence_parallel": True}])
@on_ranks(4)
def test_with_an_idle_rank_and_with_roles(roles):
    check_model(Fused(), inputs(), PLAN, mesh=grid() if roles else None, **roles or {})
    assert not any(kind == "all_to_all" for _, kind in planned())
    assert roles or planned() == LLAMAS


@pytest.mark.extended
@pytest.mark.parametrize(
    "family, kernels", [("phi3", {"qkv_rope_forward", "swiglu_backward"}), ("gpt2", set())]
)
@on_ranks(2)
def test_hugging_face_models_keep_their_fusions(family, kernels):
    batch = batch_for(family)
    how = {"example_inputs": batch} if family == "gpt2" else {}  # which has no plan of its own
    check_model(hugging_face(family), batch, options={"kernels": "triton"}, **how)
    assert not any(kind == "all_to_all" for _, kind in planned())
    assert kernels <= {kernel.name for kernel in last_report().kernels}


@on_ranks(2)
def test_heads_come_before_the_features_of_a_single_kv_head():
    class OneKvHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.kv, self.out = nn.Linear(8, 12), nn.Linear(8, 4), nn.Linear(12, 8)

        def forward(self, x):
            q, kv = self.q(x).unflatten(-1, (3, 4)).transpose(1, 2), self.kv(x)[:, None]
            return self.out(((q @ kv.mT).softmax(-1) @ kv).transpose(1, 2).flatten(2))

    plan = tpcompile.plan_of(sharded_copy(OneKvHead(), {"q": "colwise", "kv": "colwise", "out": "rowwise"}))
    assert (plan["q.weight"], plan["kv.weight"]) == (("tp/3x4", None), ("tp", None))


@on_ranks(2)
def test_plans_say_how_rows_are_stored(tmp_path):
    class Untraceable(Fused):
        def forward(self, x, scales):
            return super().forward(x) * scales["all"]

    reference, path = Untraceable(), tmp_path / f"{dist.get_rank()}.json"
    assert tpcompile.plan_of(sharded_copy(reference, PLAN))["qkv.weight"] == ("tp", None)
    tpcompile.infer_plan(reference, tp_mesh(), example_inputs=(inputs()["x"], {"all": 2})).save(path)
    model = sharded_copy(reference, tpcompile.Plan.load(path))
    rows = [[*range(16), *range(24, 32), *range(36, 44)], [*range(16, 24), *range(32, 36), *range(44, 48)]]
    assert torch.equal(model.qkv.weight.to_local(), reference.qkv.weight[rows[dist.get_rank()]])
    exact = sharded_copy(Fused(), PLAN | {"qkv": [Shard(0)]})
    assert exact.qkv.weight.placements == (Shard(0),)
    for entry in ("tp/3x8", "tp/48", "tp/0x1+48x1"):
        with pytest.raises(ShardingError, match="not sections of 48 indices"):
            sharded_copy(reference, {"qkv": (entry, None)})


@on_ranks(2)
def test_made_up_inputs_reach_no_hook():
    model, seen = Fused(), []
    model.qkv.register_forward_hook(lambda *_: seen.append(open(__file__).close()))
    model.register_forward_pre_hook(lambda *_: 1 / 0)
    assert tpcompile.plan_of(tpcompile.parallelize(model, tp_mesh(), PLAN))["qkv.bias"] == (QKV,)
    assert not seen
    with pytest.raises(ZeroDivisionError):
        model(**inputs())


@on_ranks(2)
def test_reads_and_writes_mean_the_one_device_rows():
    model = sharded_copy(reference := Fused(), PLAN)
    new = torch.randn(48, 10)
    with torch.no_grad():
        for each in (model, reference):
            each.qkv.weight[20:30] *= new[20:30]
            each.out.weight[:, 15:17] = 1.0
            each.gate_up.bias.data = torch.arange(14.0)
    assert_same_weights(model, reference)
    weight, want = model.qkv.weight, reference.qkv.weight
    assert_close(weight.redistribute(placements=[Shard(1)]).to_local(), want.chunk(2, 1)[dist.get_rank()])
    placed = distribute_tensor(new + dist.get_rank(), tp_mesh(), weight.placements)
    assert_close(weight + placed, want + new)
    with pytest.raises((AssertionError, RuntimeError, ValueError)):  # and not other rows
        DTensor.from_local(
            placed.to_local(), tp_mesh(), weight.placements, shape=new.shape, stride=(10, 1)
        ).full_tensor()
    kept = []
    model.out.weight.register_hook(kept.append)
    for each in (model, reference, model, reference):
        (each.qkv.weight.full_tensor() if each is model else want).mul(new).sum().backward()
        each.out.weight.square().sum().backward()
    assert_gradients_close(model, reference)
    assert_close(kept[0], 2 * reference.out.weight)
    weight.data = torch.ones(50, 10)
    assert_close(weight, torch.ones(50, 10))


@pytest.mark.parametrize("how", [{}, extended({"fused": True}), extended({"foreach": True})], ids=str)
@pytest.mark.parametrize("is_compiled", [False, extended(True)])
@on_ranks(2)
def test_optimizers_step_alike(how, is_compiled):
    model, x = sharded_copy(reference := Fused(), PLAN), inputs()["x"].detach()
    ours, theirs, run = adam(model, **how), adam(reference, **how), compiled(model)
    if is_compiled:
        ours.step = compiled(ours.step, fullgraph=False)
    for _ in range(2):
        step(model, ours, x, run), step(reference, theirs, x)
    assert_same_weights(model, reference)
    assert all(state["exp_avg"].placements == p.placements for p, state in ours.state.items())


@on_ranks(2)
def test_compiled_code_reads_and_writes_the_one_device_rows():
    model = sharded_copy(reference := Fused(), PLAN)

    @torch.no_grad()
    def edit(weight):
        weight[:, :2].mul_(2)
        weight[20:30] = 1.0
        return (
            weight[3:27].clone(),
            weight.view(-1).cumsum(0),
            weight.t() @ weight,
            weight.norm(),
            weight.sum(0),
        )

    for got, want in zip(compiled(edit)(model.qkv.weight), edit(reference.qkv.weight), strict=True):
        assert_close(got, want)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_files_of_each_rank_and_pickles(tmp_path):
    plain = {"qkv.*": [Shard(0)], "gate_up.*": [Shard(0)], "out.weight": [Shard(1)], "down": "rowwise"}
    reference, x, path = Fused(), inputs()["x"].detach(), tmp_path / f"{dist.get_rank()}.pt"
    model, theirs = sharded_copy(reference, plain), adam(reference)
    optimizer = adam(model)
    for plan in (PLAN, plain):
        step(model, optimizer, x, compiled(model)), step(reference, theirs, x)
        torch.save([model.state_dict(), optimizer.state_dict()], path)
        optimizer = adam(model := sharded_copy(Fused(), plan))
        for target, state in zip((model, optimizer), torch.load(path), strict=True):
            target.load_state_dict(state)
        assert_same_weights(model, reference)
    step(model, optimizer, x, compiled(model)), step(reference, theirs, x)
    assert_same_weights(model, reference)
    assert all(state["exp_avg"].placements == p.placements for p, state in optimizer.state.items())
    model = sharded_copy(reference, PLAN)
    for duplicate in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same_weights(duplicate, reference)
        assert tpcompile.plan_of(duplicate) == tpcompile.plan_of(model)


def storages(reference):
    """On 4 ranks: in sections alone, under our role, and under FSDP2."""
    yield sharded_copy(reference, PLAN)
    yield sharded_copy(reference, PLAN, grid(), fully_shard="dp")
    yield fully_shard(sharded_copy(reference, PLAN, grid()["tp"]), mesh=grid()["dp"])


@on_ranks(4)
def test_checkpoints_load_on_other_meshes(tmp_path):
    reference, folder = Fused(), shared(tmp_path)
    for i, model in enumerate(storages(reference)):
        assert_same_weights(model, reference)
        dcp.async_save(model.state_dict(), checkpoint_id=folder / str(i)).result()
        for other in (Fused(), *storages(Fused())):
            dcp.load(other.state_dict(), checkpoint_id=folder / str(i))
            assert_same_weights(other, reference)
        writer = dcp.HuggingFaceStorageWriter(
            str(folder / f"hf{i}"), save_distributed=True, enable_consolidation=True
        )
        dcp.save(model.state_dict(), storage_writer=writer)
        with torch.device("meta"):
            empty = Fused()
        assert_same_weights(tpcompile.materialize(sharded_copy(empty, PLAN), folder / f"hf{i}"), reference)


@pytest.mark.parametrize("broadcasts", [False, True])
@on_ranks(4)
def test_full_state_dicts(broadcasts):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    step(reference := Fused(), theirs := adam(reference), inputs()["x"])

    for model in storages(Fused()):
        full = get_model_state_dict(reference), get_optimizer_state_dict(reference, theirs)
        weights, moments = ({}, {}) if broadcasts and dist.get_rank() else copy.deepcopy(full)
        set_model_state_dict(model, weights, options=options)
        set_optimizer_state_dict(model, ours := adam(model), moments, options=options)
        got = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        for name, want in reference.named_parameters():
            assert_close(got[name], want, name)
            assert_close(
                ours.state[model.get_parameter(name)]["exp_avg"], theirs.state[want]["exp_avg"], name
            )


@pytest.mark.extended
@on_ranks(4)
def test_training_under_fsdp2():
    model, x = sharded_copy(reference := Fused(), PLAN, grid()["tp"]), inputs()["x"].detach()
    model.compile(backend="tpcompile", options={"codegen": "eager"})
    ours, theirs = adam(fully_shard(model, mesh=grid()["dp"])), adam(reference)
    for _ in range(2):
        step(model, ours, x.chunk(2)[grid()["dp"].get_local_rank()]), step(reference, theirs, x)
    assert_gradients_close(model, reference)
    assert_same_weights(model, reference)
    assert planned() == {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 1}


@pytest.mark.extended
@pytest.mark.parametrize("is_first", [False, True])
@on_ranks(2)
def test_lora_on_fused_weights(is_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(PLAN), init_lora_weights=False))

    bare, batch = Fused(), inputs()
    reference = adapted(copy.deepcopy(bare))
    model = sharded_copy(reference, PLAN) if is_first else adapted(sharded_copy(bare, PLAN))
    assert_close(train_step(compiled(model), batch), train_step(reference, batch))
    assert_gradients_close(model, reference)
    assert {kind for _, kind in planned()} == {"all_reduce"}
    assert_same_weights(model.merge_and_unload(), reference.merge_and_unload())
