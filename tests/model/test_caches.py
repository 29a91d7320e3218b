"""KV caches in a model's own buffers."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    compiled,
    grid,
    last_report,
    planned,
    sharded_copy,
    tp_mesh,
)
from tests.support.pool import extended, on_ranks

SIZE, LENGTH = 4, 10
PLAN = {"*qkv": "colwise", "*out": "rowwise"}


class Cache(nn.Module):
    def __init__(self, heads, how):
        super().__init__()
        self.how = how
        for name in ("keys", "values"):
            shape = (1, LENGTH, heads, SIZE) if how == "slice" else (1, heads, LENGTH, SIZE)
            self.register_buffer(name, torch.zeros(shape))

    def update(self, at, k, v):
        for cache, new in ((self.keys, k), (self.values, v)):
            if self.how == "index_put":
                cache[:, :, at] = new
            elif self.how == "index_copy":
                cache.index_copy_(2, at, new)
            else:
                cache[:, : LENGTH // 2] = cache[:, LENGTH // 2 :] / 2
                cache[:, -len(at) :].copy_(new.transpose(1, 2))
        caches = self.keys, self.values
        return [x.transpose(1, 2) for x in caches] if self.how == "slice" else caches


class Attention(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        self.kv_heads, self.cache, self.breaks = kv_heads, None, False
        width = 2 * kv_heads * SIZE
        self.qkv, self.out = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, x, at):
        parts = self.qkv(x).split([n * self.kv_heads * SIZE for n in (2, 1, 1)], -1)
        q, k, v = (part.unflatten(-1, (-1, SIZE)).transpose(1, 2) for part in parts)
        if self.cache is not None:
            k, v = self.cache.update(at, k, v)
        if self.breaks:
            torch._dynamo.graph_break()
        k, v = (each.repeat_interleave(2, 1) for each in (k, v))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, kv_heads=2, how="index_put"):
        super().__init__()
        self.layers = nn.ModuleList(Attention(kv_heads) for _ in range(2))
        self.calls = [(torch.randn(1, 1, 2 * kv_heads * SIZE), torch.tensor([i])) for i in range(3)]
        if how:
            self.setup_caches(how)

    def setup_caches(self, how):
        for layer in self.layers:
            layer.cache = Cache(layer.kv_heads, how)

    def forward(self, x, at):
        for layer in self.layers:
            x = x + layer(x, at)
        return x


def pair(*args, plan=None, mesh=None, **how):
    reference = Decoder(*args)
    how |= {} if plan else {"example_inputs": reference.calls[0]}
    return sharded_copy(reference, plan, mesh, **how), reference


def assert_decodes_alike(run, model, reference, mode=torch.no_grad):
    with mode():
        for call in reference.calls:
            assert_close(run(*call), reference(*call))
    for (name, got), want in zip(model.named_buffers(), reference.buffers(), strict=True):
        assert_close(got, want, name)


def assert_split_by_head(model):
    assert all(isinstance(x, DTensor) and x.to_local().numel() < x.numel() for x in model.buffers())
    assert planned() == {("forward", "all_reduce"): 2} and not last_report().fallbacks


@pytest.mark.parametrize(
    "kv_heads, how, plan",
    [(3, "index_put", None), extended(2, "slice", PLAN), extended(2, "index_copy", None)],
)
@on_ranks(2)
def test_a_cache_is_stored_by_head(kv_heads, how, plan):
    model, reference = pair(kv_heads, how, plan=plan)
    run, shard = compiled(model), model.layers[0].cache.keys.to_local()
    assert_decodes_alike(run, model, reference)
    assert_split_by_head(model)
    torch.save(model.state_dict(), file := io.BytesIO())
    graphs = len(tpcompile.reports())
    for each in (model, reference):
        each.layers[0].cache.keys.zero_()
        each.layers[1].cache.values[:, 1, 1] = 3.0
    assert_decodes_alike(run, model, reference)
    for each in (model, reference):
        each.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_decodes_alike(run, model, reference)
    assert len(tpcompile.reports()) == graphs
    assert model.layers[0].cache.keys.to_local().data_ptr() == shard.data_ptr()


@pytest.mark.parametrize("kv_heads, how", [(3, "index_put"), extended(2, "slice")])
@on_ranks(2)
def test_caches_that_are_made_later(kv_heads, how):
    model, reference = pair(kv_heads, None)
    run, before = compiled(model), len(tpcompile.reports())
    for _ in range(2):
        model.setup_caches(how), reference.setup_caches(how)
        assert_decodes_alike(run, model, reference, torch.inference_mode)
    assert_split_by_head(model)
    assert len(tpcompile.reports()) == before + 1


@on_ranks(2)
def test_a_cache_that_something_else_refers_to_stays_whole_until_a_later_call():
    reference = Decoder()
    model = copy.deepcopy(reference)
    first, second = (layer.cache for layer in model.layers)
    held = (first.keys, second.values[0]) if tp_mesh().get_rank() == 1 else ()
    tpcompile.parallelize(model, tp_mesh(), example_inputs=reference.calls[0])
    assert [isinstance(x, DTensor) for x in model.buffers()] == [False, True, True, False]
    assert not held or held[0] is first.keys
    del held
    tpcompile.parallelize(model, tp_mesh(), example_inputs=reference.calls[0])
    assert all(isinstance(x, DTensor) for x in model.buffers())


@pytest.mark.parametrize("kv_heads", [3, extended(2)])
@on_ranks(2)
def test_writes_reach_the_cache_however_the_model_runs(kv_heads):
    model, reference = pair(kv_heads, "slice")
    with pytest.warns(UserWarning, match="gathers its cache"):
        assert_decodes_alike(model, model, reference)
    assert_decodes_alike(torch.compile(model, backend="aot_eager", fullgraph=True), model, reference)
    new = torch.tensor([0]), *torch.randn(2, 1, kv_heads, 1, SIZE)
    got, want = compiled(model.layers[0].cache.update)(*new), reference.layers[0].cache.update(*new)
    assert_close(got[0], want[0])
    model.layers[1].breaks = True
    assert_decodes_alike(compiled(model, fullgraph=False), model, reference)


@pytest.mark.extended
@on_ranks(2)
def test_gradients_flow_through_a_cache_to_earlier_calls():
    model, reference = pair(3, "index_put")
    for run in (compiled(model), reference):
        [run(*call) for call in reference.calls][-1].sum().backward()
    assert_gradients_close(model, reference)


@pytest.mark.extended
@pytest.mark.parametrize("roles", [{}, {"fully_shard": "dp"}])
@on_ranks(4)
def test_on_a_grid_and_with_inductor(roles):
    model, reference = pair(3, "index_put", mesh=grid(), **roles)
    assert_decodes_alike(compiled(model, codegen="inductor"), model, reference)
    assert all(isinstance(x, DTensor) for x in model.buffers())
