"""Tracing for a plan leaves the model, and all that its forward reaches, as it was."""

import collections
import copy
import dataclasses
import functools
import random
import threading
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tpcompile
from tests.support.checks import assert_close, assert_gradients_close, compiled, sharded_copy, tp_mesh
from tests.support.pool import on_ranks
from tpcompile.api.tracing import trace
from tpcompile.testing.families import batch_for, hugging_face

SEEN, TABLE = [], None


@functools.lru_cache(maxsize=4)
def cached_ones(size):
    return torch.ones(size)


def remember(module, args, output):
    SEEN.append(output)


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0
    last: object = dataclasses.field(init=False)


class Restless(nn.Module):
    masks, calls = {}, 0

    def __init__(self, fails=False):
        super().__init__()
        self.layer, self.norm, self.fails = nn.Linear(4, 4), nn.BatchNorm1d(4), fails
        self.config = types.SimpleNamespace(nested={"sizes": ([1],)}, lock=threading.Lock(), on=False)
        self.kinds, self.recent, self.slotted = set(), collections.deque([0], maxlen=1), Slotted()
        self.order, self.counts = collections.OrderedDict(a=1, b=2), np.zeros(2)

    def forward(self, x, notes):
        global TABLE
        if not self.config.on:
            self.config.on, self.extra, TABLE = True, nn.Linear(4, 4), x + 1
            self.register_buffer("scale", torch.ones(4), persistent=False)
            self.layer.register_forward_hook(lambda module, args, kwargs, y: 2 * y, with_kwargs=True)
            self.layer.register_forward_pre_hook(lambda module, args: None)
            nn.utils.parametrize.register_parametrization(self.layer, "bias", nn.Identity())
        self.config.nested["sizes"][0].append(x)
        self.kinds.add(x.dtype)
        self.recent.append(x)
        self.order.move_to_end("a")
        self.counts += 1
        self.slotted.calls, self.slotted.last = 1, x
        self.masks[4], type(self).calls = x > 0, 1
        notes.append(x.add_(1))
        y = self.extra(self.norm(self.layer(x))) * self.scale * cached_ones(4)
        self.eval()
        return y @ y if self.fails and y.sum() > 0 else y


@pytest.mark.parametrize("fails", [False, True])
def test_what_a_forward_changes_is_put_back(fails):
    model, x, notes = Restless(fails), torch.zeros(2, 4), []
    names, state = [set(vars(module)) for module in model.modules()], copy.deepcopy(model.state_dict())
    if fails:
        with pytest.raises(tpcompile.ShardingError, match=r"cannot be traced.*same reduction dim"):
            trace(model, (x, notes))
    else:
        trace(model, (x, notes))
    assert names == [set(vars(module)) for module in model.modules()]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert len(list(model.buffers())) == 3 and model.norm.training and type(model.layer) is nn.Linear
    assert not model.layer._forward_hooks and not model.layer._forward_pre_hooks
    assert not model.layer._forward_hooks_with_kwargs and not model._non_persistent_buffers_set
    assert not model.config.on and model.config.nested == {"sizes": ([1],)}
    assert not model.kinds and list(model.recent) == [0] and list(model.order) == ["a", "b"]
    assert not model.counts.any() and not model.slotted.calls and not hasattr(model.slotted, "last")
    assert not Restless.masks and not Restless.calls and TABLE is None
    assert type(cached_ones(4)) is torch.Tensor
    assert not notes and not x.any()
    cached_ones.cache_clear()


class Calling(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4)
        self.action, self.plain = action, torch.zeros(4)

    def forward(self, x):
        self.action(self.plain)
        return super().forward(x) + self.plain


WRITES = {
    "method": lambda t: t.add_(1),
    "operator": lambda t: t.__iadd__(1),
    "aten": lambda t: torch.ops.aten.add_.Tensor(t, 1),
    "out": lambda t: torch.mul(t + 1, 2, out=t),
    "item": lambda t: t.__setitem__(0, 1),
    "view": lambda t: t[:2].add_(1),
    "through data": lambda t: t.data.add_(1),
    "data": lambda t: setattr(t, "data", torch.ones(4)),
    "shape": lambda t: t.unsqueeze_(0),
    "flag": lambda t: t.requires_grad_(),
    "attribute": lambda t: setattr(t, "note", 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_plain_tensors_are_not_written(write):
    model = Calling(WRITES[write])
    trace(model, torch.ones(2, 4))
    assert model.plain.tolist() == [0] * 4 and model.plain._version == 0
    assert not model.plain.requires_grad and not vars(model.plain)


def test_random_generators_stay_where_they_were():
    own = torch.Generator(), random.Random(0), np.random.default_rng(0), np.random.RandomState(0)

    def states():
        tensors = [generator.get_state().tolist() for generator in (torch.default_generator, own[0])]
        arrays = [generator.get_state()[2] for generator in (np.random, own[3])]
        return tensors, arrays, random.getstate(), own[1].getstate(), own[2].bit_generator.state

    def draw(_):
        torch.manual_seed(5), own[0].manual_seed(5)
        return [generator.random() for generator in (random, np.random, *own[1:])]

    model, x = Calling(draw), torch.ones(2, 4)
    before = states()
    trace(model, x)
    assert states() == before


def test_hooks_run_and_leave_nothing_outside():
    model, outputs, by_name, calls = nn.Linear(4, 4), [], {}, 0
    names, recorder = {model: "layer"}, collections.UserList()

    def hook(module, args, output):
        nonlocal calls
        calls += 1
        outputs.append(output)
        recorder.append(output)
        return output.cos()

    def store(table, module, args):
        table[names[module]] = args

    model.register_forward_hook(hook)
    model.register_forward_pre_hook(functools.partial(store, by_name))
    with nn.modules.module.register_module_forward_hook(remember):
        module, _ = trace(model, torch.ones(2, 4))
    assert "cos" in module.code
    assert not (outputs or by_name or calls or recorder or SEEN)


def test_closures_over_the_model_read_the_traced_parameters():
    model = nn.Linear(4, 4, bias=False)
    inner, weight = model.forward, model.weight
    model.forward = lambda x: inner(x) @ weight
    module, weights = trace(model, torch.ones(2, 4))
    assert [len(node.users) for node in weights] == [2] and not module.graph.find_nodes(op="get_attr")


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_cache_among_the_inputs_keeps_its_tokens(kind):
    model, tokens = hugging_face("llama", num_hidden_layers=1), torch.tensor([[1, 2, 3]])
    cache = getattr(transformers, kind)(
        config=model.config, **{"max_cache_len": 8} if "Static" in kind else {}
    )
    with torch.no_grad():
        model(tokens, past_key_values=cache, use_cache=True)
    keys = cache.layers[0].keys.clone()
    trace(model, {"input_ids": tokens, "past_key_values": cache, "use_cache": True})
    assert cache.get_seq_length() == 3 and torch.equal(cache.layers[0].keys, keys)


@pytest.mark.parametrize("output", ["hidden_states", "attentions", "router_logits"])
def test_captured_outputs_come_once(output):
    model = hugging_face("mixtral", num_hidden_layers=1)
    model.set_attn_implementation("eager")
    batch, reference = batch_for("mixtral") | {f"output_{output}": True}, copy.deepcopy(model)
    trace(model, batch)
    got, want = (each(**batch)[output] for each in (model, reference))
    assert want
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@on_ranks(2)
def test_a_parallelized_model_is_traced_again():
    reference = hugging_face("llama", num_hidden_layers=1)
    batch = batch_for("llama") | {"output_hidden_states": True}
    model = sharded_copy(reference, {"*.up_proj": "colwise"})
    parameters = list(model.parameters())
    tpcompile.infer_plan(model, tp_mesh(), {"*.gate_proj": "colwise"}, example_inputs=batch)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    got, want = (torch.stack(each(**batch).hidden_states) for each in (model, reference))
    assert_close(got, want)


@pytest.mark.extended
@on_ranks(2)
def test_llava_trains_alike():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=32, use_cache=False),
        image_token_index=31,
        image_seq_length=4,
    )
    reference, tokens = transformers.LlavaForConditionalGeneration(config), torch.randint(31, (2, 8))
    tokens[:, 1:5] = 31
    batch = {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(2, 3, 8, 8)}
    model = sharded_copy(reference, example_inputs=batch)
    assert any(p.placements[0].is_shard() for p in model.model.vision_tower.parameters())
    # Transformers takes a lock to add its hooks in the first call, which breaks the graph on any backend.
    got, want = (each(**batch) for each in (compiled(model, fullgraph=False), reference))
    got.loss.backward()
    want.loss.backward()
    assert_close(got.logits, want.logits)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        if theirs.grad is None and ours.grad is not None:  # a graph's unused output sends back zeros
            theirs.grad = torch.zeros_like(theirs)
    assert_gradients_close(model, reference)
