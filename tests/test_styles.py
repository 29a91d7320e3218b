"""Plans written for `parallelize_module` and Hugging Face, on unedited models."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
)
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tpcompile
from bench.families import batch_for, hugging_face
from tpcompile import ShardingError
from tpcompile.frontend.styles import parse_style

from .checks import (
    QUICK,
    assert_close,
    assert_gradients_close,
    assert_trains_alike,
    check_model,
    compiled,
    grid,
    last_report,
    line,
    planned,
    sharded_copy,
)
from .models import PLAN, Tower
from .pool import on_ranks

WIDTH, VOCABULARY = 16, 21
extended = pytest.mark.extended


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, scale):
        q, k, v = (w(x).view(*x.shape[:2], 4, 4).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(q * scale, k, v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH), nn.Linear(WIDTH, 24)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.feed_forward = Attention(), FeedForward()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x, scale):
        x = x + self.attention(self.attention_norm(x), scale)
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    def __init__(self, depth=1, recomputes=False):
        super().__init__()
        self.tok_embeddings, self.recomputes = nn.Embedding(VOCABULARY, WIDTH), recomputes
        self.layers = nn.ModuleDict({str(i): Layer() for i in range(depth)})
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x, scale = self.tok_embeddings(tokens), torch.arange(4.0)
        for layer in self.layers.values():
            x = checkpoint(layer, x, scale, use_reentrant=False) if self.recomputes else layer(x, scale)
        return self.output(self.norm(x)).double()


def layer_plan():
    return {
        "attention_norm": SequenceParallel(),
        "attention": PrepareModuleInput(
            input_layouts=(Shard(1), Replicate()), desired_input_layouts=(Replicate(), Replicate())
        ),
        "attention.w[qkv]": ColwiseParallel(use_local_output=False),
        "attention.wo": RowwiseParallel(output_layouts=Shard(1)),
        "ffn_norm": SequenceParallel(),
        "feed_forward": PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
        "feed_forward.w[13]": ColwiseParallel(),
        "feed_forward.w2": RowwiseParallel(output_layouts=Shard(1)),
    }


def llama_plan(splits_logits):
    return {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "layers.*": layer_plan(),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(
            input_layouts=Shard(1),
            output_layouts=Shard(-1) if splits_logits else Replicate(),
            use_local_output=not splits_logits,
        ),
    }


def assert_learns_alike(run, model, reference, length=6):
    tokens = torch.randint(VOCABULARY, (2, length))
    logits, wanted = run(tokens), reference(tokens)
    with loss_parallel():
        for each in (logits, wanted):
            F.cross_entropy(each.flatten(0, 1), tokens.flatten()).backward()
    assert_close(logits, wanted)
    assert_gradients_close(model, reference)
    return logits


@on_ranks(2)
def test_the_tutorials_plan_with_loss_parallel():
    reference = Llama()
    model = pickle.loads(pickle.dumps(copy.deepcopy(sharded_copy(reference, llama_plan(True)))))
    for run in (compiled(model), model):
        assert assert_learns_alike(run, model, reference).placements == (Shard(2),)
    # Around the embedding, attention and the MLP. Backward also sums the gradients of the norms and a bias.
    each_way = {
        (phase, kind): 3 for phase in ("forward", "backward") for kind in ("all_gather", "reduce_scatter")
    }
    assert planned() == each_way | {("backward", "all_reduce"): 1}


@extended
@pytest.mark.parametrize("splits_logits", [True, False])
@pytest.mark.parametrize("how", ["lengths", "checkpoints", "inductor"])
@on_ranks(2)
def test_the_tutorials_plan_in_other_settings(how, splits_logits):
    reference = Llama(recomputes=how == "checkpoints")
    model = sharded_copy(reference, llama_plan(splits_logits))
    run = compiled(model, codegen="inductor" if how == "inductor" else "eager")
    for length in (6, 7, 3, 1) if how == "lengths" else (5,):
        assert isinstance(assert_learns_alike(run, model, reference, length), DTensor) == splits_logits


@extended
@on_ranks(2)
def test_layouts_hold_across_a_graph_break():
    reference, before = Llama(), len(tpcompile.reports())
    model = sharded_copy(reference, llama_plan(True))
    model.layers["0"].attention.wq.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert assert_learns_alike(compiled(model, fullgraph=False), model, reference).placements == (Shard(2),)
    assert sum(planned(each)["forward", "reduce_scatter"] for each in tpcompile.reports()[before:]) >= 2


@extended
@on_ranks(2)
def test_layouts_keep_the_kernels_of_plain_sequence_parallelism():
    spelt_out = PLAN | {
        "*_norm": SequenceParallel(),
        "blocks.*.[qkv]": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.gate": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.out": RowwiseParallel(output_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    found = []
    for plan in (PLAN, spelt_out):
        model = Tower(depth=1)
        check_model(model, model.inputs(), plan, {"kernels": "triton"}, sequence_parallel=True)
        found.append({kernel.name for kernel in last_report().kernels})
        assert planned()["forward", "reduce_scatter"] == planned()["backward", "reduce_scatter"] == 2
    assert found[0] == found[1] >= {"qkv_backward_input", "swiglu_forward"}, found


@on_ranks(2)
def test_equal_blocks_with_plans_of_their_own_compile_once():
    reference, before = Llama(depth=3), len(tpcompile.reports())
    model = sharded_copy(reference, {f"layers.{i}": layer_plan() for i in range(3)})
    for layer in model.layers.values():
        layer.compile(backend="tpcompile", fullgraph=True, options=QUICK)
    tokens = torch.randint(VOCABULARY, (2, 5))
    with torch.no_grad():
        assert_close(model(tokens), reference(tokens))
    assert len(tpcompile.reports()) == before + 1
    assert planned()["forward", "reduce_scatter"] == 2


@pytest.mark.parametrize("blocks_first", [True, False])
@on_ranks(2)
def test_one_call_for_the_model_and_one_for_each_block(blocks_first):
    reference = Llama(depth=2)
    model, at_once = copy.deepcopy(reference), sharded_copy(reference, plan := llama_plan(True))
    del plan["layers.*"]
    calls = [(model, plan), *((layer, layer_plan()) for layer in model.layers.values())]
    for module, each in calls[::-1] if blocks_first else calls:
        tpcompile.parallelize(module, line(), each)
    assert tpcompile.plan_of(model) == tpcompile.plan_of(at_once)
    assert type(model.layers["1"].attention) is type(at_once.layers["0"].attention)
    assert assert_learns_alike(model, model, reference).placements == (Shard(2),)


class Scaled(nn.Module):
    """Its sum over a dimension needs a collective only if that dimension is split."""

    def forward(self, x, factor=None):
        return x.sum(0) * (1 if factor is None else factor.sum())


class Caller(nn.Module):
    def __init__(self, inner, by_keyword=False):
        super().__init__()
        self.inner, self.by_keyword = inner, by_keyword

    def forward(self, x):
        return self.inner(x=x.sin()) if self.by_keyword else self.inner(x.sin())


def prepared(given, desired):
    return PrepareModuleInput(input_layouts=(given, Shard(0)), desired_input_layouts=(desired, Shard(0)))


def forward_kinds():
    return [each.kind for each in last_report().collectives if each.phase == "forward"]


@pytest.mark.parametrize(
    "style, by_keyword, kinds",
    [
        (prepared(Shard(1), Shard(0)), True, ["all_to_all", "all_reduce"]),
        (
            PrepareModuleInput(
                input_kwarg_layouts={"x": Replicate()}, desired_input_kwarg_layouts={"x": Shard(0)}
            ),
            False,
            ["all_reduce"],
        ),
        (
            PrepareModuleOutput(output_layouts=Shard(0), desired_output_layouts=Shard(1)),
            False,
            ["all_to_all", "all_gather"],
        ),
        (
            PrepareModuleInputOutput(
                input_layouts=Replicate(),
                desired_input_layouts=Shard(0),
                output_layouts=Partial(),
                desired_output_layouts=Shard(-1),
            ),
            False,
            ["reduce_scatter", "all_gather"],
        ),
        (SequenceParallel(sequence_dim=0), False, ["reduce_scatter", "all_gather"]),
    ],
    ids=["input", "keyword", "output", "both", "sequence_dim"],
)
@on_ranks(2)
def test_layouts_decide_the_collectives(style, by_keyword, kinds):
    inputs = {"x": torch.randn(5, 4, 3, requires_grad=True)}
    check_model(Caller(Scaled(), by_keyword), inputs, {"inner": style})
    assert forward_kinds() == kinds


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = FeedForward(), FeedForward()

    def forward(self, x):
        return self.a(x) + self.b(x)


@extended
@pytest.mark.parametrize(
    "a, b, kinds",
    [
        (Partial(), Partial(), ["all_reduce"]),
        (Shard(0), Replicate(), ["all_gather", "all_reduce", "reduce_scatter"]),
    ],
    ids=str,
)
@on_ranks(2)
def test_a_rowwise_output_is_summed_as_its_layout_says(a, b, kinds):
    rowwise = {"a.w2": RowwiseParallel(output_layouts=a), "b.w2": RowwiseParallel(output_layouts=b)}
    inputs = {"x": torch.randn(4, 3, WIDTH, requires_grad=True)}
    check_model(Branches(), inputs, {"*.w[13]": "colwise"} | rowwise)
    assert sorted(forward_kinds()) == kinds


@extended
@on_ranks(4)
def test_layouts_leave_the_other_axes_of_the_mesh_alone():
    reference, x = FeedForward(), torch.randn(4, 6, WIDTH)
    plan = {
        "w[13]": ColwiseParallel(input_layouts=Shard(1)),
        "w2": RowwiseParallel(output_layouts=Shard(1)),
    }
    model, mesh = sharded_copy(reference, plan, grid()), grid()
    run = compiled(lambda x: tpcompile.shard(model(x), mesh, ("dp", "tp", None)))
    with torch.no_grad():
        assert_close(run(tpcompile.shard(x, mesh, ("dp", "tp", None))), reference(x))
    assert [(c.kind, c.axis) for c in last_report().collectives] == [
        ("all_gather", "tp"),
        ("reduce_scatter", "tp"),
    ]


@dataclasses.dataclass
class Answer:
    loss: torch.Tensor
    logits: torch.Tensor
    states: list


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(WIDTH, 7), Attention()

    def forward(self, x):
        logits = self.head(state := self.body(x, 1)).tanh()
        return Answer(logits.mean(), logits, [state])


@on_ranks(2)
def test_only_what_the_last_layers_ask_for_leaves_as_a_dtensor():
    keeps = ColwiseParallel(use_local_output=False)
    reference, x = Headed(), torch.randn(2, 3, WIDTH)
    model = sharded_copy(reference, {"head": keeps, "body.w[qkv]": keeps, "body.wo": RowwiseParallel()})
    with torch.no_grad():
        got, want = compiled(model)(x), reference(x)
    assert got.logits.placements == (Shard(2),)
    assert type(got.loss) is type(got.states[0]) is torch.Tensor
    assert_close(got.logits, want.logits)
    style = PrepareModuleOutput(
        output_layouts=Shard(1), desired_output_layouts=Shard(0), use_local_output=False
    )
    assert sharded_copy(FeedForward(), style)(x).placements == (Shard(0),)


@pytest.mark.parametrize(
    "layout, factor, match",
    [(Shard(3), None, "input 'x' of Scaled: .* does not fit"), (Shard(0), [1], "'factor'.* not a tensor")],
    ids=["dimension", "list"],
)
@on_ranks(2)
def test_layouts_that_do_not_fit_their_argument(layout, factor, match):
    class Lenient(Scaled):
        def forward(self, x, factor):
            return x * 2

    Lenient.__name__ = "Scaled"
    with pytest.raises(ShardingError, match=f"PrepareModuleInput cannot place .*{match}"):
        compiled(sharded_copy(Lenient(), prepared(layout, layout)))(torch.ones(2, 2), factor)


@on_ranks(2)
def test_a_style_name_may_differ_in_case_and_spaces():
    sloppy = {key: f" {style.title()}\t" for key, style in PLAN.items()} | {"blocks.*": "ALL_REDUCE "}
    assert tpcompile.plan_of(sharded_copy(Tower(), sloppy)) == tpcompile.plan_of(sharded_copy(Tower(), PLAN))


def test_every_style_of_hugging_face_is_known():
    from transformers.distributed import expert_parallel, tensor_parallel  # noqa: F401  # they register them

    splits = {name: parse_style(name).splits for name in tensor_parallel.ALL_PARALLEL_STYLES}
    assert len(splits) > 15
    assert all(splits[name] == "outputs" for name in splits if "colwise" in name)
    assert all(splits[name] == "inputs" for name in splits if "rowwise" in name)


@extended
@on_ranks(2)
def test_torch_styles_over_a_hugging_face_models_own_plan():
    reference, batch = hugging_face("llama"), batch_for("llama")
    gathers = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    plan = reference.tp_plan | {
        "model.layers.*": {
            "*layernorm": SequenceParallel(),
            "self_attn": gathers,  # which is called with keywords alone
            "mlp": gathers,
        },
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    model = sharded_copy(reference, plan)
    run = compiled(model)
    assert_trains_alike(run, model, reference, batch)
    assert planned()["forward", "reduce_scatter"] >= 4
    assert run(**batch).logits.placements == (Shard(2),)
