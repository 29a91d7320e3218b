"""`context_parallel`: one process's results from a rank's own tokens, under any mask and at any length."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from tests.support.checks import (
    assert_close,
    assert_gradients_close,
    assert_trains_alike,
    compiled,
    last_report,
    products,
    train_step,
)
from tests.support.models import Tower
from tests.support.pool import extended, on_devices, on_ranks
from tpcompile.compiler.cost.attention import Heads
from tpcompile.testing.families import FAMILIES, batch_for, hugging_face

from .support import check_roles, kinds, largest_operand, with_roles


@pytest.mark.parametrize("kv_heads", [2, 1])
@on_devices(2)
def test_the_heads_decide_the_exchange_and_the_work_is_even(kv_heads):
    reference = Tower(kv_heads=kv_heads, depth=1)
    inputs = reference.inputs(1, 64)
    _, run = check_roles(reference, inputs, {"cp": 2})
    exchanged = set(kinds(phase="backward")) - {"all_reduce", "all_gather"}
    assert exchanged == ({"all_to_all"} if kv_heads == 2 else {"reduce_scatter"})
    assert ("all_to_all" in kinds(phase="forward")) == (kv_heads == 2)
    works = [None, None]
    dist.all_gather_object(works, products(lambda: train_step(run, inputs)))
    assert works[0] == works[1] <= products(lambda: train_step(reference, inputs)) / 2


@pytest.mark.parametrize(("ranks", "exchanges_heads"), [(2, True), (8, True), (7, False)])
def test_uneven_heads_lose_to_gathered_keys(ranks, exchanges_heads):
    heads = Heads(queries=32, keys=8, size=128)
    assert (heads.seconds_exchanging_heads(ranks) < heads.seconds_exchanging_keys(ranks)) == exchanges_heads


MASKS = {
    "none": lambda i, j, ids: None,
    "causal": lambda i, j, ids: j <= i,
    "window": lambda i, j, ids: (j <= i) & (j > i - 5),
    "both ways": lambda i, j, ids: (i - j).abs() < 4,
    "left padding": lambda i, j, ids: (j <= i) & (ids > 0)[:, None, None],
    "documents": lambda i, j, ids: ((j <= i) & (ids[:, :, None] == ids[:, None])).unsqueeze(1),
    "prefix": lambda i, j, ids: (j <= i) | (j < i.shape[0] // 3),
    "alibi": lambda i, j, ids: ((j - i) / torch.arange(1, 5)[:, None, None]).masked_fill(j > i, -torch.inf)[
        None
    ],
    "finite": lambda i, j, ids: torch.where((j <= i) & (ids > 0)[:, None, None], 0, -1e4),
    "tril": lambda i, j, ids: torch.ones(len(i), len(i), dtype=torch.bool).tril(2),
}


class Masked(nn.Module):
    def __init__(self, mask, kv_heads, head_size=4):
        super().__init__()
        self.mask, self.sizes = mask, [4 * head_size, kv_heads * head_size, kv_heads * head_size]
        self.qkv, self.out = nn.Linear(8, sum(self.sizes)), nn.Linear(4 * head_size, 8)

    def forward(self, x, ids):
        q, k, v = (
            h.unflatten(-1, (-1, self.sizes[0] // 4)).transpose(1, 2)
            for h in self.qkv(x).split(self.sizes, -1)
        )
        positions = torch.arange(x.shape[1])
        mask = MASKS[self.mask](positions[:, None], positions, ids)
        return self.out(
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)
        )

    @staticmethod
    def inputs(length):
        ids = (torch.arange(length) >= torch.tensor([[2], [length // 2]])).long() + (torch.arange(length) > 9)
        return {"x": torch.randn(2, length, 8, requires_grad=True), "ids": ids}


QUICK_MASKS = [("window", 1), ("left padding", 2), ("documents", 1), ("prefix", 2)]
ALL_MASKS = [(mask, heads) for mask in MASKS for heads in (1, 2)]


@pytest.mark.parametrize(("mask", "kv_heads"), [x if x in QUICK_MASKS else extended(*x) for x in ALL_MASKS])
@on_ranks(2)
def test_a_mask_holds_and_is_never_built(mask, kv_heads):
    reference = Masked(mask, kv_heads)
    model = with_roles(reference, Masked.inputs(8), {"cp": 2})
    run = compiled(model)
    for length in (512, 13, 3, 601):
        inputs = Masked.inputs(length)
        assert_trains_alike(run, model, reference, inputs)
        if length > 500:  # each block is an eighth, for 2 sequences or for ALiBi's 4 heads
            assert largest_operand(lambda: train_step(run, inputs)) < 0.51 * length**2  # noqa: B023
            model.zero_grad(), reference.zero_grad()


WITH_SDPA = [(x, "sdpa") if x == "mistral" else extended(x, "sdpa") for x in FAMILIES if x != "gemma2"]


@pytest.mark.parametrize(("family", "attention"), [*WITH_SDPA, *(extended(x, "eager") for x in FAMILIES)])
@on_devices(2)
def test_a_family(family, attention):
    reference, inputs = hugging_face(family, attention), batch_for(family, length=11)
    _, run = check_roles(reference, inputs, {"cp": 2})
    work = torch.tensor(products(lambda: train_step(run, inputs)))
    dist.all_reduce(work)
    assert work <= 1.05 * products(lambda: train_step(reference, inputs))
    sums = [c for c in last_report().collectives if (c.phase, c.kind) == ("backward", "all_reduce")]
    assert sums and all("a gradient needs it" in c.cause for c in sums)


@pytest.mark.parametrize(
    ("kv_heads", "options"),
    [(1, {}), extended(2, {}), extended(1, {"codegen": "inductor"}), extended(2, {"codegen": "inductor"})],
)
@on_devices(2)
def test_packed_documents_with_their_positions_and_labels(kv_heads, options):
    reference = hugging_face("llama", num_key_value_heads=kv_heads, num_hidden_layers=1)
    model = with_roles(reference, batch_for("llama"), {"cp": 2})
    run = compiled(lambda **batch: model(**batch).loss, **options)
    for lengths in ([5, 11], [2, 7, 4]):
        positions = torch.cat([torch.arange(n) for n in lengths])[None]
        batch = batch_for("llama", 1, sum(lengths)) | {"position_ids": positions}
        got, want = run(**batch), reference(**batch).loss
        assert_close(got, want)
        got.backward(), want.backward()
        assert_gradients_close(model, reference)


@pytest.mark.extended
@on_devices(4)
def test_a_cache_that_training_fills_and_drops_moves_nothing():
    batch, plans = batch_for("llama", 2, 8), []
    for use_cache in (False, True):
        reference = hugging_face("llama", num_hidden_layers=1, use_cache=use_cache)
        model = with_roles(reference, batch, {"fsdp": 2, "cp": 2})
        assert_close(compiled(lambda model=model: model(**batch).loss)(), reference(**batch).loss)
        plans.append(kinds())
    assert plans[0] == plans[1]


@pytest.mark.extended
@on_devices(2)
def test_logits_that_are_shifted_by_a_slice_stay_split():
    reference, ids = (
        hugging_face("llama", num_hidden_layers=1, vocab_size=1000),
        torch.randint(3, 99, (2, 16)),
    )
    model = with_roles(reference, {"input_ids": ids}, {"cp": 2})

    def loss(model, ids):
        return F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    run = compiled(loss)
    for tokens, share in [(ids, 1 / 8), (ids[:, :11].clone(), 1 / 2)]:  # a dynamic slice needs an all-to-all
        got, want = run(model, tokens), loss(reference, tokens)
        assert_close(got, want)
        got.backward(), want.backward()
        assert_gradients_close(model, reference)
        forward = [c for c in last_report().collectives if c.phase == "forward"]
        assert max(c.bytes for c in forward) < tokens.numel() * 1000 * 4 * share, forward


@pytest.mark.parametrize(
    ("sizes", "kv_heads", "sequence_parallel"),
    [
        ({"cp": 2, "tp": 2}, 4, True),
        extended({"cp": 2, "tp": 2}, 2, True),
        extended({"cp": 2, "tp": 2}, 4, False),
        extended({"tp": 2, "cp": 2}, 1, False),
        extended({"fsdp": 2, "cp": 2}, 1, False),
        extended({"dp": 2, "cp": 2}, 2, False),
        extended({"cp": 4}, 2, False),
    ],
)
@on_devices(4)
def test_with_another_axis(sizes, kv_heads, sequence_parallel):
    reference = Tower(kv_heads=kv_heads, depth=1)
    batch = 1 if "tp" in sizes else 3
    model = with_roles(reference, reference.inputs(), sizes, sequence_parallel=sequence_parallel)
    run = compiled(model)
    for length in (16, 13, 2):
        assert_trains_alike(run, model, reference, reference.inputs(batch, length))
        if sequence_parallel:
            assert kinds("tp", "forward").count("reduce_scatter") == 2


@pytest.mark.parametrize(
    ("mask", "kv_heads"),
    [("left padding", 1), extended("window", 1), extended("left padding", 2), extended("documents", 1)],
)
@on_devices(2)
def test_the_kernels_take_a_band_and_padding(mask, kv_heads):
    reference = Masked(mask, kv_heads, head_size=16)
    model = with_roles(reference, Masked.inputs(8), {"cp": 2})
    run = compiled(model, kernels="triton")
    for length in (24, 13):
        assert_trains_alike(run, model, reference, Masked.inputs(length))
        names = {kernel.name for kernel in last_report().kernels}
        assert ({"attention_forward", "attention_backward"} <= names) == (mask != "documents")
