import math

import pytest
import torch
from torch.nn import functional as F

from tests.support.pool import extended
from tpcompile_kernels import attention

from .support import both_ways, check, kernels, reason_against

Q, KV = (2, 4, 5, 16), (2, 2, 7, 16)
PADDING = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]]).bool()[:, None, None]
LEAST = torch.finfo(torch.float32).min


@pytest.fixture
def calls(monkeypatch):
    """The KV heads, mask dtype and band that the fusion gives the forward kernel."""
    seen, forward = [], attention.attention_forward

    def watched(q, k, v, mask, summary, scale, softcap, lowest, highest, fill, sinks):
        seen.append((k.shape[1], None if mask is None else mask.dtype, lowest, highest))
        return forward(q, k, v, mask, summary, scale, softcap, lowest, highest, fill, sinks)

    monkeypatch.setattr(attention, "attention_forward", watched)
    return seen


def distance(q, k):
    return torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]


def window(q, k):
    return (distance(q, k) <= 2) & (distance(q, k) > -1)


def triangle(q, k):
    return torch.ones(q.shape[-2], k.shape[-2]).tril(2)


SDPA = {
    "full": (lambda q, k: {"scale": 0.7}, (None, None, None)),
    "causal": (lambda q, k: {"is_causal": True}, (None, None, 0)),
    "window": (lambda q, k: {"attn_mask": window(q, k)}, (None, 0, 2)),
    "window and padding": (lambda q, k: {"attn_mask": window(q, k) & PADDING}, (torch.bool, 0, 2)),
    "bias": (lambda q, k: {"attn_mask": distance(q, k) / 3}, (torch.float32, None, None)),
    "every other key": (lambda q, k: {"attn_mask": distance(q, k) % 2 == 0}, (torch.bool, None, None)),
}


@pytest.mark.parametrize("name", SDPA)
def test_sdpa_gives_its_scale_and_mask(name, calls):
    settings, expected = SDPA[name]
    check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings(q, k)), Q, KV, KV
    )
    assert set(kernels()) == both_ways("attention")
    assert calls == [(2, *expected)]


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def by_hand(adjust):
    def attend(q, k, v):
        return adjust(q @ repeated(k).mT, q, k).softmax(-1) @ repeated(v)

    return attend


BY_HAND = {
    "unscaled": (lambda s, q, k: s, (None, None, None)),
    "triangle": (lambda s, q, k: (s / 4).masked_fill(triangle(q, k) == 0, -math.inf), (None, None, 2)),
    "upper triangle": (
        lambda s, q, k: s.masked_fill(torch.ones(5, 7, dtype=torch.bool).triu(1), -1e9),
        (None, None, 0),
    ),
    "capped window": (
        lambda s, q, k: (s * 0.3 / 2).tanh() * 2 + torch.where(window(q, k), 0, LEAST),
        (None, 0, 2),
    ),
    "rows with no key, added": (
        lambda s, q, k: s / 4 + torch.where(window(q, k) & PADDING, 0, LEAST),
        (torch.float32, None, None),
    ),
    "rows with no key, filled": (
        lambda s, q, k: torch.where(distance(q, k) < 0, s / 4, -1e9),
        (torch.bool, None, None),
    ),
    "bools, added": (lambda s, q, k: s + window(q, k) + PADDING, (torch.float32, None, None)),
    "the lowest bit": (
        lambda s, q, k: s.masked_fill((torch.ones((), dtype=torch.bool) & distance(q, k)) == 0, -math.inf),
        (torch.bool, None, None),
    ),
    "bias and triangle": (
        lambda s, q, k: (distance(q, k) / 3 + s).masked_fill(distance(q, k) > 0, -math.inf),
        (torch.float32, None, 0),
    ),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_softmax_attention_by_hand(name, calls):
    adjust, expected = BY_HAND[name]
    check(by_hand(adjust), Q, KV, KV)
    assert set(kernels()) == both_ways("attention")
    assert calls == [(2, *expected)]


def with_einsum(q, k, v):
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@pytest.mark.parametrize(
    "attend, inputs",
    [
        (with_einsum, [(2, 5, 3, 16)] * 3),
        (lambda q, k, v: torch.bmm(torch.bmm(q, k.mT).softmax(2), v), [(3, 5, 16)] * 3),
        (by_hand(lambda s, q, k: s / 4), [torch.randn(Q), torch.randn(KV), KV]),
        (by_hand(lambda s, q, k: s / 4), [Q, torch.randn(KV), torch.randn(KV)]),
        (lambda x: (x @ x.mT / 4).softmax(-1) @ x, [Q]),
    ],
    ids=["einsum", "three dimensions", "only v learns", "only q learns", "one tensor for all"],
)
def test_other_spellings(attend, inputs):
    check(attend, *inputs)
    assert set(kernels()) == both_ways("attention")


def with_sinks(shift=lambda x: x.max(-1, keepdim=True).values, mask=None, is_first=False, kept=None):
    """By default as in gpt-oss."""

    def attend(q, k, v, sinks):
        scores = q @ repeated(k).mT / 4
        scores = scores if mask is None else scores + torch.where(mask(q, k), 0, LEAST)
        column = sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)
        logits = torch.cat([column, scores] if is_first else [scores, column], -1)
        weights = (logits - shift(logits) if shift else logits).softmax(-1)
        return weights[..., kept or (slice(1, None) if is_first else slice(-1))] @ repeated(v)

    return attend


SINKS = {
    "window": (with_sinks(mask=window), (None, 0, 2)),
    "rows with no key": (with_sinks(mask=lambda q, k: window(q, k) & PADDING), (torch.float32, None, None)),
    "first, unshifted": (with_sinks(shift=None, is_first=True), (None, None, None)),
    "amax": (with_sinks(shift=lambda x: x.amax(-1, keepdim=True)), (None, None, None)),
    "detached": (with_sinks(shift=lambda x: x.amax(-1, keepdim=True).detach()), (None, None, None)),
}


@pytest.mark.parametrize("name", [*list(SINKS)[:2], *map(extended, list(SINKS)[2:])])
def test_sinks(name, calls):
    attend, expected = SINKS[name]
    check(attend, Q, KV, KV, (4,))
    assert set(kernels()) == both_ways("attention") and not reason_against("attention")
    assert calls == [(2, *expected)]


@pytest.mark.extended
def test_sinks_in_bfloat16():
    inputs = [torch.randn(x, dtype=torch.bfloat16, requires_grad=True) for x in (Q, KV, KV, (4,))]
    check(with_sinks(), *inputs, tolerance=2e-2)
    assert set(kernels()) == both_ways("attention")


@pytest.mark.parametrize("learns", [extended(0), extended(2), extended(3), None])
def test_sinks_where_one_input_learns_or_none(learns):
    inputs = [x if i == learns else torch.randn(x) for i, x in enumerate([Q, KV, KV, (4,)])]
    check(with_sinks(mask=window), *inputs, train=learns is not None)
    assert set(kernels()) == ({"attention_decode"} if learns is None else both_ways("attention"))


@pytest.mark.extended
def test_sinks_follow_dynamic_lengths_under_inductor():
    def inputs(queries, keys):
        tensors = [torch.randn(1, n, length, 16) for n, length in ((4, queries), (2, keys), (2, keys))]
        tensors = [tensor.requires_grad_() for tensor in (*tensors, torch.randn(4))]
        for tensor in tensors[:3]:
            torch._dynamo.mark_dynamic(tensor, 2)
        return tensors

    run = check(attend := with_sinks(), *inputs(5, 7), codegen="inductor")
    check(attend, *inputs(9, 20), run=run)
    assert set(kernels()) == both_ways("attention")


@pytest.mark.extended
@pytest.mark.parametrize(
    "attend",
    [with_sinks(kept=slice(1, None)), with_sinks(shift=lambda x: x.amax(-2, keepdim=True))],
    ids=["a key is dropped", "shifted by column"],
)
def test_what_only_resembles_sinks_is_left_alone(attend):
    check(attend, Q, KV, KV, (4,))
    assert not kernels()


@pytest.mark.parametrize("name", ["window and padding", extended("causal"), extended("full")])
def test_sdpa_with_values_of_another_size(name):
    """On a CPU, that is SDPA's math backend. Under the padding, some queries see no key."""
    settings, _ = SDPA[name]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings(q, k))

    check(attend, Q, KV, (2, 2, 7, 24))
    assert set(kernels()) == both_ways("attention")


def returns_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return (weights @ v).sum(-1) + weights[..., 0]


@pytest.mark.parametrize(
    "attend, inputs, reason",
    [
        (F.scaled_dot_product_attention, [(1, 2, 5, 8)] * 3, "head size 8"),
        (returns_its_weights, [Q] * 3, "other ops read"),
        (lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, [Q, Q, Q, (5, 5)], "needs a gradient"),
        (lambda q, k, v: (q @ k.mT).clamp(max=40).softmax(-1) @ v, [Q] * 3, "constant scale"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v, [Q] * 3, "second product"),
        (lambda q, k, v: ((s := q @ k.mT / 8) + s).softmax(-1) @ v, [Q] * 3, "computed from its scores"),
    ],
    ids=["narrow heads", "weights used", "learned bias", "clamped", "weights changed", "added to itself"],
)
def test_it_declines_with_a_reason(attend, inputs, reason):
    check(attend, *inputs)
    assert not kernels()
    assert reason in reason_against("attention")


def test_a_softmax_over_queries_is_not_attention():
    check(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, Q, Q, Q)
    assert not kernels()


def test_a_band_follows_dynamic_lengths(calls):
    def attend(q, k, v):
        positions = torch.arange(q.shape[2]) + (k.shape[2] - q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, torch.arange(k.shape[2]) <= positions[:, None])

    def inputs(queries, keys):
        tensors = [torch.randn(1, 2, length, 16, requires_grad=True) for length in (queries, keys, keys)]
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 2)
        return tensors

    run = check(attend, *inputs(5, 7))
    check(attend, *inputs(9, 20), run=run)
    assert len(calls) == 1 and calls[0][1] is None


@pytest.mark.quick
def test_a_few_queries_without_gradients_decode():
    check(by_hand(lambda s, q, k: s.masked_fill(~PADDING, -math.inf)), (2, 4, 1, 16), KV, KV, train=False)
    assert set(kernels()) == {"attention_decode"}


def with_mask(make):
    def attend(q, k, v):
        places = torch.arange(q.shape[2])
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, make(places[:, None], places))

    return attend


def documents(queries, keys):
    """As Hugging Face finds packed documents, here in positions that only count up."""
    starts = torch.diff(keys, prepend=keys[:1] - 1) != 1
    return (keys <= queries) & (starts.cumsum(0)[queries] == starts.cumsum(0)[keys])


@pytest.mark.parametrize(
    "make, is_dropped",
    [
        (lambda queries, keys: keys <= queries, True),
        (lambda queries, keys: (keys <= queries) & (keys > queries - 50), True),
        (lambda queries, keys: keys <= queries + 50, True),
        (documents, True),
        (lambda queries, keys: keys <= queries + 1, False),
        (lambda queries, keys: (keys <= queries) & (keys > queries - 3), False),
        (lambda queries, keys: (keys <= queries) & (keys != 2), False),
    ],
    ids=["causal", "a wide window", "no bound", "one document", "ahead", "a window", "a hole"],
)
def test_declined_attention_loses_its_mask_only_if_is_causal_says_the_same(make, is_dropped):
    inputs = [torch.randn(1, 2, 9, 8, requires_grad=True) for _ in range(3)]  # too narrow for our kernel
    run = check(with_mask(make), *inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        run(*inputs).sum().backward()
    calls = [event.input_shapes for event in profile.events() if "flash_attention_for_cpu" in event.name]
    assert [any(shape[-2:] == [9, 9] for shape in shapes) for shapes in calls] == [not is_dropped] * 2
