"""A script that reads or edits a split KV cache gets what it gets on one device, or a named error."""

import copy
import io
import pickle
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import cache_utils

import tpcompile
from tests.support.checks import assert_close, compiled, grid, new_mesh, observed, planned, sharded_copy
from tests.support.pool import extended, on_ranks
from tpcompile import ShardingError
from tpcompile.testing.families import batch_for, hugging_face

PLAN = {"*.[qkv]_proj": "colwise", "*.o_proj": "rowwise"}
many_compiles = torch._dynamo.config.patch(recompile_limit=64)


def pair(family="llama", heads=4, mesh=None, **changes):
    reference = hugging_face(family, **dict(num_hidden_layers=1, num_key_value_heads=heads) | changes)
    return compiled(sharded_copy(reference, PLAN, mesh)), reference


def new_cache(kind, config):
    if kind == "static":
        return transformers.StaticCache(config, 12)
    return transformers.DynamicCache(config=config) if kind == "dynamic" else transformers.DynamicCache()


def tokens(length):
    return torch.arange(3, 3 + 2 * length).view(2, length) * length


def filled(model, kind="dynamic"):
    cache = new_cache(kind, model.config)
    model(tokens(5), past_key_values=cache)
    return cache


def step(model, cache):
    return model(tokens(1), past_key_values=cache).logits


def own_heads(cache):
    return cache.layers[0].inner.keys.shard.shape[1]


def assert_same_cache(got, want, what="cache"):
    assert int(got.get_seq_length()) == int(want.get_seq_length()), what
    for ours, right in zip(got.layers, want.layers, strict=True):
        assert_close(ours.keys, right.keys, f"{what}: keys")
        assert_close(ours.values, right.values, f"{what}: values")


def check_scripts(scripts, run, reference, kind):
    """A script may return the cache to go on with."""
    for script in scripts:
        caches = [filled(model, kind) for model in (run, reference)]
        got, want = (script(cache, cache.layers[0]) or cache for cache in caches)
        assert_close(step(run, got), step(reference, want), script.__name__)
        assert_same_cache(got, want, script.__name__)


def zero_a_head(cache, layer):
    layer.values[:, 0] = 0


def write_through_views(cache, layer):
    layer.keys[0].transpose(0, 1)[1:3].mul_(3)
    layer.values.data.unbind(1)[-1].add_(1)
    torch.neg(layer.keys, out=layer.keys)
    layer.values *= 2


def write_through_two_reads(cache, layer):
    first, second = layer.values, layer.values
    first[:, 0] += 1
    second[:, -1] += first[:, 0]
    first.mul_(2)


def swap_heads(cache, layer):
    values = layer.values
    layer.keys = keys = layer.keys.flip(1)
    keys[:, 0] = 1
    values[:, -1] = 1


def update_by_hand(cache, layer):
    new = layer.keys[:, :, :1] * 2
    keys, _ = cache.update(new, -new, 0)
    keys[:, 1] = 0


def save_and_load(cache, layer):
    torch.save(cache, file := io.BytesIO())
    assert b"tpcompile" not in file.getvalue()
    with torch.serialization.safe_globals([type(cache), layer.__class__, cache_utils.DynamicLayer]):
        return torch.load(io.BytesIO(file.getvalue()))


def edit_beside_a_copy(cache, layer):
    duplicate = copy.deepcopy(cache)
    layer.keys.zero_()
    return duplicate


def keep_the_last_tokens(cache, layer):
    layer.keys, layer.values = layer.keys[:, :, -3:], layer.values[:, :, -3:]


def rebuild(cache, layer):
    return transformers.DynamicCache([(keys, values) for keys, values, _ in cache])


def make_a_layer_alike(cache, layer):
    cache.layers[0] = type(layer)()
    cache.update(layer.values, layer.keys, 0)


def hand_over_views(cache, layer):
    other = transformers.DynamicCache()
    other.update(*[torch.zeros(2, 1, 1, 1)] * 2, 0)
    other.layers[0].keys, other.layers[0].values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
    return other


EDITS = [zero_a_head, write_through_views, write_through_two_reads, swap_heads, update_by_hand]
EDITS += [save_and_load, edit_beside_a_copy]
RESIZES = [keep_the_last_tokens, rebuild, make_a_layer_alike, hand_over_views]


@pytest.mark.parametrize(
    "family, kind, mode",
    [
        pytest.param("llama", "dynamic", "no_grad", marks=pytest.mark.quick),
        extended("llama", "static", "inference_mode"),
        extended("llama", "growing", "inference_mode"),
        extended("llama", "static", "no_grad"),
        extended("mistral", "dynamic", "no_grad"),
        extended("mistral", "static", "inference_mode"),
    ],
)
@on_ranks(2)
@many_compiles
def test_reads_and_edits(family, kind, mode):
    run, reference = pair(family)
    with getattr(torch, mode)():
        check_scripts(EDITS + RESIZES * (kind == "growing"), run, reference, kind)


@pytest.mark.parametrize("heads", [extended(1), extended(2), extended(6)])
@on_ranks(4)
@many_compiles
def test_heads_that_the_ranks_do_not_divide(heads):
    run, reference = pair(heads=heads, num_attention_heads=12, hidden_size=48)
    with torch.no_grad():
        check_scripts([zero_a_head, swap_heads, save_and_load, rebuild], run, reference, "dynamic")


@pytest.mark.parametrize("kind", ["dynamic", extended("static")])
@on_ranks(2)
def test_the_caches_own_methods_send_nothing(kind):
    def rearrange(cache):
        cache = copy.deepcopy(cache)
        cache.reorder_cache(torch.tensor([1, 0]))
        if kind == "dynamic":
            cache.crop(-2)
            cache.batch_repeat_interleave(2)
            cache.batch_select_indices(torch.tensor([3, 0]))
        return cache

    run, reference = pair()
    with torch.no_grad():
        cache, full, got = filled(run, kind), filled(reference, kind), []
        want, _ = rearrange(full), full.reset()
        assert not observed(lambda: cache.layers[0].keys.mul_(1).shape)
        assert not observed(lambda: (got.append(rearrange(cache)), cache.reset()))
        assert own_heads(got[0]) == 2
        assert_close(step(run, cache), step(reference, full))
        assert_close(step(run, got[0]), step(reference, want))


@pytest.mark.parametrize("kind", [extended("dynamic"), "static"])
@on_ranks(2)
def test_a_token_costs_the_same_after_reads_and_edits(kind):
    run, reference = pair()
    with torch.inference_mode():
        got, want = filled(run, kind), filled(reference, kind)
        held = [cache.layers[0].values for cache in (got, want)]  # a static cache goes on writing to it
        for i in range(4):
            if i == 2:
                compiles = len(tpcompile.reports())
            assert_close(step(run, got), step(reference, want))
            assert_close(*held)
            for cache, values in zip((got, want), held, strict=True):
                values.mul_(2)
                cache.layers[0].keys *= 2
        assert len(tpcompile.reports()) == compiles
        assert planned() == {("forward", "all_reduce"): 1}
        assert_same_cache(got, want)
        assert getattr(got.layers[0], "num_heads", 4) == 4


@pytest.mark.parametrize("heads", [1, extended(4)])
@on_ranks(2)
def test_a_cache_passes_between_sharded_and_unsharded_models(heads):
    run, reference = pair(heads=heads)
    with torch.no_grad():
        got, want = filled(reference), filled(reference)
        for model in (run, reference, run, torch.compile(reference, backend="eager", fullgraph=True)):
            assert_close(step(model, got), step(reference, want))
        assert_same_cache(got, want)


@pytest.mark.extended
@on_ranks(4)
def test_a_cache_passes_between_meshes():
    wide, reference = pair()
    narrow = compiled(sharded_copy(reference, PLAN, grid()["tp"]))
    with torch.no_grad():
        got, want = filled(wide), filled(reference)
        with pytest.raises(ShardingError, match="Gather the cache first"):
            step(narrow, got)
        got = pickle.loads(pickle.dumps(got))
        assert_close(step(narrow, got), step(reference, want))
        assert own_heads(got) == 2
        with pytest.warns(UserWarning, match="runs uncompiled"):
            assert_close(step(wide._orig_mod, got), step(reference, want))
        assert own_heads(got) == 1
        assert_close(step(compiled(sharded_copy(reference, PLAN, new_mesh())), got), step(reference, want))
        assert_same_cache(got, want)


@pytest.mark.extended
@on_ranks(2)
def test_edits_in_compiled_code():
    def edit_and_step(model, cache):
        cache.layers[0].values[:, 0] = 0
        return step(model, cache)

    def double(x):
        x[:, 1].mul_(2)

    run, reference = pair()
    with torch.no_grad():
        got, want = filled(run), filled(reference)
        assert_close(compiled(edit_and_step)(run._orig_mod, got), edit_and_step(reference, want))
        torch.compile(double, backend="eager")(got.layers[0].keys)
        double(want.layers[0].keys)
        assert_same_cache(got, want)


@pytest.mark.extended
@on_ranks(2)
@many_compiles
def test_blocks_compiled_apart_with_a_graph_break_in_attention():
    reference = hugging_face("llama", num_key_value_heads=4)
    model = sharded_copy(reference, PLAN)
    model.model.layers[1].self_attn.v_proj.register_forward_hook(torch.compiler.disable(lambda *args: None))
    for block in model.model.layers:
        block.forward = compiled(block.forward, fullgraph=False)
    with torch.no_grad():
        check_scripts([zero_a_head], model, reference, "growing")
        assert [layer.inner.keys.shard.shape[1] for layer in filled(model).layers] == [2, 2]


@on_ranks(2)
def test_gradients_flow_through_what_is_read():
    run, reference = pair()
    for model in (run, reference):
        cache = filled(model)
        cache.layers[0].values = cache.layers[0].values.flip(1)
        (cache.layers[0].keys.square().sum() + step(model, cache).square().sum()).backward()
    for name in ("k_proj", "v_proj"):
        assert_close(*(getattr(m.model.layers[0].self_attn, name).weight.grad for m in (run, reference)))


@pytest.mark.parametrize("family, how", [extended("llama", {"num_beams": 2}), extended("t5", {})])
@on_ranks(2)
def test_the_cache_that_generate_returns(family, how):
    reference, batch = hugging_face(family, num_hidden_layers=1), batch_for(family, length=5)
    model = sharded_copy(reference, example_inputs=batch)
    for module in [model, model.get_encoder()] if family == "t5" else [model]:
        module.forward = compiled(module.forward)
    how = how | dict(max_new_tokens=3, min_new_tokens=3, use_cache=True, return_dict_in_generate=True)
    got, want = (m.generate(batch["input_ids"], **how).past_key_values for m in (model, reference))
    for cache in (got, pickle.loads(pickle.dumps(got))):
        for ours, right in zip(cache, want, strict=True):
            for x, y in zip(ours, right, strict=True):
                assert x is y is None or assert_close(x, y) is None


@on_ranks(2)
def test_what_would_be_lost_is_named():
    run, _ = pair()
    cache = new_cache("dynamic", run.config)
    early = cache.layers[0]
    with torch.no_grad():
        run(tokens(5), past_key_values=cache)
    for use in (lambda x: x.shape, lambda x: x[0], lambda x: 2 * x, lambda x: torch.cat([x]), pickle.dumps):
        with pytest.raises(ShardingError, match=r"from cache\.layers again"):
            use(early.keys)
    layer = cache.layers[0]
    for change in (lambda x: x.transpose_(1, 2), lambda x: setattr(x, "data", x * 2)):
        with pytest.raises(ShardingError, match="Assign"):
            change(layer.keys)
    with pytest.raises(ValueError, match="read-only"):
        layer.keys.numpy()[0] = 0
    with torch.no_grad():
        cache = filled(run, "static")
        keys = cache.layers[0].keys
        cache.update(*[torch.ones(2, 4, 1, keys.shape[-1])] * 2, 0)
    with pytest.raises(ShardingError, match=r"Read layer\.keys"):
        keys.zero_()


class CenteringLayer(cache_utils.DynamicLayer):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values - values.mean(1, keepdim=True), *args, **kwargs)


class FadingCache(transformers.DynamicCache):
    def update(self, *args, **kwargs):
        keys, values = super().update(*args, **kwargs)
        return keys, values.mul_(0.5)


@pytest.mark.extended
@on_ranks(2)
def test_caches_with_code_of_their_own_see_all_heads():
    run, reference = pair()
    for make in (lambda: transformers.Cache(layers=[CenteringLayer()]), FadingCache):
        got, want = make(), make()
        with torch.no_grad():
            for _ in range(2):
                assert_close(step(run, got), step(reference, want))
        assert_same_cache(got, want)


@on_ranks(2)
def test_one_rank_cannot_save_alone():
    run, reference = pair()
    with torch.no_grad():
        cache, start = filled(run), time.monotonic()
        if dist.get_rank() == 0:
            with pytest.raises(ShardingError, match="KV cache is split by head"):
                torch.save(cache, io.BytesIO())
            assert time.monotonic() - start < 30
        dist.barrier()
        assert_close(step(run, cache), step(reference, filled(reference)))


LEAVES_TRANSFORMERS_ALONE = """
import torch
from transformers import cache_utils
from tests.integrations import test_kv_cache as tests
from tpcompile.compat import join_fake_world

def members():
    tables = {name: vars(x) if isinstance(x, type) else x for name, x in vars(cache_utils).items()}
    return {name: dict(x) for name, x in tables.items() if hasattr(x, "items") and name[0] != "_"}

join_fake_world(0, 2)
before = members()
reference = tests.hugging_face("llama", num_hidden_layers=1)
with torch.no_grad():
    split = tests.filled(tests.sharded_copy(reference, tests.PLAN).eval())
    assert tests.own_heads(split) == 1
    assert type(tests.filled(reference).layers[0]) is cache_utils.DynamicLayer
assert members() == before
"""


@pytest.mark.extended
def test_transformers_is_left_as_it_was():
    """In a new process, which no earlier test can have changed."""
    subprocess.run([sys.executable, "-c", LEAVES_TRANSFORMERS_ALONE], check=True)


@on_ranks(2)
def test_targets_that_differ_are_found_beside_a_cache():
    run, _ = pair(heads=3, num_attention_heads=6, hidden_size=24)
    run(tokens(5), use_cache=True).logits.sum().backward()
    with pytest.raises(ShardingError, match="the gradient of output"):
        (run(tokens(5), use_cache=True).logits * dist.get_rank()).sum().backward()
