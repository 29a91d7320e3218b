"""FlexAttention on a rank's own heads and sequences, with functions that see the global indices."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import tpcompile
from tests.support.checks import (
    assert_close,
    assert_trains_alike,
    compiled,
    last_report,
    observed,
    planned,
    sharded_copy,
)
from tests.support.pool import extended, on_ranks, on_stub_as_rank_0_of_8

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
BATCH, LENGTH, SIZE = 3, 32, 16
PLAN = {"q": "colwise", "k": "colwise", "v": "colwise", "o": "rowwise"}


class Attention(nn.Module):
    """Every function depends on the batch and the head, both by arithmetic and through a captured tensor."""

    def __init__(self, heads=4, key_heads=2, has_lse=False, length=LENGTH, block=16, device="cpu"):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(24, n * SIZE, bias=False) for n in (heads, key_heads, key_heads))
        self.o, self.has_lse = nn.Linear(heads * SIZE, 24), has_lse
        self.slopes = nn.Parameter(torch.randn(heads) / 8)  # read only at the head
        self.shared = nn.Parameter(torch.randn(key_heads, length))  # read at a function of the head
        self.to(device)
        documents = torch.arange(length, device=device) // (
            5 + 6 * torch.arange(BATCH, device=device)[:, None]
        )

        def allowed(b, h, i, j):
            return (i >= j) & (i - j < 2 + 6 * h + b) & (documents[b, i] == documents[b, j]) | (i == j)

        self.mask = flex.create_block_mask(allowed, BATCH, heads, length, length, device, BLOCK_SIZE=block)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v))
        members, slopes, shared = q.shape[1] // k.shape[1], self.slopes, self.shared

        def score(s, b, h, i, j):
            return s * (1 + h / 4 + b / 2) + slopes[h] * (i - j) + shared[h // members, j]

        wanted = flex.AuxRequest(lse=self.has_lse)
        out, aux = flex.flex_attention(q, k, v, score, self.mask, enable_gqa=True, return_aux=wanted)
        out = out * aux.lse.sigmoid().unsqueeze(-1).to(out.dtype) if self.has_lse else out
        return self.o(out.transpose(1, 2).flatten(2))


def with_backward_on_cpu():
    """PyTorch refuses it since Inductor has no kernel. The op itself runs."""
    return mock.patch.object(flex, "_validate_device", lambda *_: None)


def sharded(reference, x, role=None, plan=None):
    mesh = init_device_mesh(x.device.type, (dist.get_world_size(),), mesh_dim_names=("x" if role else "tp",))
    return sharded_copy(reference, plan, mesh, example_inputs=(x,), **({role: "x"} if role else {}))


def queries_of_attention(step):
    """Their shape on this rank, as the eager op multiplies them."""
    with mock.patch("torch._safe_softmax", wraps=torch._safe_softmax) as softmax:
        step()
    return tuple(softmax.call_args.args[0].shape[:3])


@pytest.mark.parametrize(
    "role, heads, shapes",
    [
        (None, (4, 2), [(3, 2, 32)] * 2),
        extended("data_parallel", (4, 2), [(2, 4, 32), (1, 4, 32)]),
        extended(None, (3, 3), [(3, 2, 32), (3, 1, 32)]),
        extended(None, (4, 1), [(3, 2, 32)] * 2),
        extended("fully_shard", (4, 2), [(2, 4, 32), (1, 4, 32)]),
        extended("context_parallel", (4, 2), [(3, 2, 32)] * 2),
    ],
)
@on_ranks(2)
def test_training_matches_one_process(role, heads, shapes):
    reference, x = Attention(*heads, has_lse=True), torch.randn(BATCH, LENGTH, 24, requires_grad=True)
    with with_backward_on_cpu():
        model = sharded(reference, x, role)
        run = compiled(model)
        assert_trains_alike(run, model, reference, {"x": x})
        assert queries_of_attention(lambda: run(x=x)) == shapes[dist.get_rank()]
    assert not last_report().fallbacks
    if role is None and heads == (4, 2):
        assert [kind for phase, kind in planned().elements() if phase == "forward"] == ["all_reduce"]


@pytest.mark.extended
@on_ranks(2)
def test_too_few_heads_for_the_context_axis_are_reported():
    reference, x = Attention(2, 1), torch.randn(BATCH, LENGTH, 24)
    with with_backward_on_cpu():
        model = sharded(reference, x, "context_parallel")
        assert_trains_alike(compiled(model), model, reference, {"x": x})
    assert [note.name for note in last_report().fallbacks] == ["flex_attention"]


@pytest.mark.extended
@on_ranks(4)
def test_a_rank_with_no_heads_and_a_checkpoint():
    reference, x = Attention(3, 3), torch.randn(BATCH, LENGTH, 24)
    with with_backward_on_cpu():
        model = sharded(reference, x, plan=PLAN)
        run = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
        assert_trains_alike(run, model, reference, {"x": x})


class Gated(nn.Module):
    """Its score function captures an activation with a value for each sequence, head and key."""

    def __init__(self):
        super().__init__()
        self.q, self.gate, self.o = nn.Linear(24, 4 * SIZE), nn.Linear(24, 4), nn.Linear(4 * SIZE, 24)

    def forward(self, x):
        q, gate = self.q(x).unflatten(-1, (4, SIZE)).transpose(1, 2), self.gate(x)
        out = flex.flex_attention(q, q.sin(), q.cos(), lambda s, b, h, i, j: s + gate[b, j, h] * (b + h + 1))
        return self.o(out.transpose(1, 2).flatten(2))


@pytest.mark.extended
@pytest.mark.parametrize("plan", [None, {"q": "colwise", "gate": "colwise", "o": "rowwise"}])
@on_ranks(2)
def test_a_capture_that_is_indexed_by_head_stays_split(plan):
    reference, x = Gated(), torch.randn(BATCH, 8, 24)
    with with_backward_on_cpu():
        model = sharded(reference, x, plan=plan)
        assert_trains_alike(compiled(model), model, reference, {"x": x})
    assert planned() == {("forward", "all_reduce"): 1}


@pytest.mark.extended
@pytest.mark.parametrize("role", [None, "data_parallel"])
@on_ranks(2)
def test_dynamic_batches_and_lengths(role):
    reference = Gated()
    with with_backward_on_cpu():
        model = sharded(reference, torch.randn(4, 8, 24), role)
        run = compiled(model, dynamic=True)
        for shape in ((5, 9), (3, 7)):
            assert_trains_alike(run, model, reference, {"x": torch.randn(*shape, 24)})
    assert not last_report().fallbacks


@pytest.mark.extended
@pytest.mark.parametrize("role", [None, "data_parallel"])
@on_ranks(2)
def test_inductor_compiles_a_share(role):
    reference, x = Attention().requires_grad_(False), torch.randn(BATCH, LENGTH, 24)
    with torch.no_grad():
        assert_close(compiled(sharded(reference, x, role), codegen="inductor")(x), reference(x))
    assert planned() == {("forward", "all_gather" if role else "all_reduce"): 1}


@pytest.mark.extended
@on_stub_as_rank_0_of_8
def test_inductor_compiles_both_halves_for_a_gpu():
    model = Attention(16, 8, has_lse=True, length=256, block=128, device="cuda")
    x = torch.empty(BATCH, 256, 24, device="cuda")
    mesh = init_device_mesh("cuda", (8,), mesh_dim_names=("tp",))
    tpcompile.parallelize(model, mesh, PLAN)
    compiled(model, codegen="inductor")(x).sum().backward()
    assert model.q.weight.grad.to_local().shape == (2 * SIZE, 24) and model.slopes.grad is not None
    assert planned()["forward", "all_reduce"] == 1 and not planned()["forward", "all_gather"]


@pytest.mark.extended
@pytest.mark.parametrize("codegen, is_padded", [("eager", True), ("inductor", False)])
@on_ranks(2)
def test_hugging_face_models_split_by_head(codegen, is_padded):
    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=1, use_cache=False)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    reference = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    flexible = copy.deepcopy(reference)
    flexible.set_attn_implementation("flex_attention")
    ids = torch.randint(64, (2, 12))
    batch = {"input_ids": ids}
    if is_padded:
        batch["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    with torch.no_grad():
        model = sharded_copy(flexible, example_inputs=batch)
        run = compiled(model, fullgraph=False, codegen=codegen)  # making the block mask breaks the graph
        assert_close(run(**batch).logits, reference(**batch).logits)
        assert observed(lambda: run(**batch)) == {"all_reduce": 3, "all_gather": 1}
