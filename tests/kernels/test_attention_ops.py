"""The registered ops, their references, their domain and their workloads."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.pool import extended
from tpcompile_kernels import attention
from tpcompile_kernels.attention import AttentionWorkload, DecodeWorkload

from .attention_support import additive, inputs, left_padded, with_pytorch
from .support import (
    assert_adds_no_guard,
    assert_equals_reference_and_repeats,
    assert_fused_matches_plain,
    assert_passes_opcheck,
    assert_refuses_wrong_shapes,
    meta,
    runner_at,
)

NAMES = ["attention_mask_summary", "attention_forward", "attention_backward", "attention_decode"]


def sample(name, has_sinks=False):
    sizes = dict(batch=3, heads=4, kv_heads=2, q_length=9, head_size=16, value_size=20 if has_sinks else 16)
    grad_out, q, k, v = inputs("cpu", torch.float32, **sizes)
    mask, bounds = left_padded(9, 0, 2, 5), (-6, None, -1e9)
    summary = attention.attention_mask_summary_reference(mask, 9, *bounds)
    scoring = (0.25, 4.0, *bounds, *([torch.randn(1, 4, 1)] if has_sinks else []))
    out, lse = attention.attention_forward_reference(q, k, v, mask, summary, *scoring)
    return {
        "attention_mask_summary": (mask, 9, *bounds),
        "attention_forward": (q, k, v, mask, summary, *scoring),
        "attention_backward": (grad_out, q, k, v, out, lse, mask, summary, *scoring),
        "attention_decode": (q, k, v, mask, *scoring),
    }[name]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    assert_passes_opcheck(getattr(attention, name), sample(name))


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_op_equals_its_reference_and_repeats_its_bits(name):
    assert_equals_reference_and_repeats(
        getattr(attention, name), getattr(attention, f"{name}_reference"), sample(name)
    )


@pytest.mark.parametrize("name", NAMES[1:])
def test_with_sinks_and_wider_values_an_op_equals_its_reference(name):
    op, reference = getattr(attention, name), getattr(attention, f"{name}_reference")
    assert_equals_reference_and_repeats(op, reference, sample(name, has_sinks=True))
    assert_refuses_wrong_shapes(op, sample(name, has_sinks=True), name)


@pytest.mark.quick
def test_symbolic_lengths_and_bounds_add_no_guard():
    def step(q, k, mask):
        bounds = (None, k.shape[2] - q.shape[2], -torch.inf)
        summary = attention.attention_mask_summary(mask, q.shape[2], *bounds)
        scoring = (mask, summary, 0.25, 0.0, *bounds)
        out, lse = attention.attention_forward(q, k, k, *scoring)
        return attention.attention_backward(out, q, k, k, out, lse, *scoring)

    _, q, k, _ = inputs("cpu", torch.float32, batch=2, heads=4, kv_heads=2, q_length=9, kv_length=21)
    graph = make_fx(step, tracing_mode="symbolic")(q, k, torch.zeros(2, 1, 9, 21))
    lengths = [node.meta["val"].shape[2].node for node in list(graph.graph.nodes)[:2]]
    assert all(length.expr.is_Symbol for length in lengths)
    symbols = [length.expr for length in lengths]
    assert [guard.expr for guard in lengths[0].shape_env.guards if guard.expr.has(*symbols)] == []


def test_decoding_adds_no_guard():
    assert_adds_no_guard(attention.attention_decode, sample("attention_decode"))


@pytest.mark.quick
def test_results_are_token_major():
    out, _ = attention.attention_forward(*sample("attention_forward"))
    gradients = attention.attention_backward(*sample("attention_backward"))
    decoded = attention.attention_decode(*sample("attention_decode"))
    assert all(result.transpose(1, 2).is_contiguous() for result in (out, *gradients, decoded))


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"highest": 0},
        {"mask": left_padded(25, 4), "softcap": 2.0, "lowest": -9},
        {"mask": left_padded(25, 4), "fill": -1e9},
        {"mask": additive(left_padded(25, 4), torch.float32)},
        {"mask": additive(left_padded(25, 4), torch.float32), "sinks": torch.arange(6.0).view(1, 6, 1)},
    ],
)
def test_references_are_attention(options):
    grad_out, q, k, v = inputs("cpu", torch.float64, heads=6, kv_heads=2, q_length=25)
    defaults = dict(
        mask=None, summary=None, scale=0.3, softcap=0.0, lowest=None, highest=None, fill=-torch.inf
    )
    out, lse = attention.attention_forward_reference(q, k, v, **defaults | options)
    gradients = attention.attention_backward_reference(grad_out, q, k, v, out, lse, **defaults | options)
    torch.testing.assert_close((out, *gradients), with_pytorch(grad_out, q, k, v, scale=0.3, **options))


HEADS = meta(1, 4, 8, 32)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ([meta(1, 4, 8, 8)] * 3, "head size 8 is outside 16 to 256"),
        ([meta(1, 4, 8, 512)] * 3, "head size 512 is outside 16 to 256"),
        ([HEADS.double()] * 3, "torch.float64 is not bfloat16, float16 or float32"),
        ([HEADS, HEADS.half(), HEADS], "k is torch.float16 but q is torch.float32"),
        ([HEADS, torch.zeros(HEADS.shape), HEADS], "k is on cpu but q is on meta"),
        ([HEADS[0], HEADS, HEADS], "q has 3 dimensions, not 4"),
        ([HEADS, HEADS[:, :3], HEADS[:, :3]], "4 query heads are not a multiple of 3 key heads"),
        ([HEADS, HEADS[..., :16], HEADS], "k has shape [1, 4, 8, 16], not [1, 4, 8, 32]"),
        ([HEADS, HEADS, HEADS[..., :8]], "value size 8 is outside 16 to 256"),
        ([HEADS, HEADS, HEADS[..., :16]], None),
        ([HEADS] * 3 + [None, meta(4)], "sinks has 1 dimensions, not 3"),
        (
            [HEADS] * 3 + [None, meta(1, 2, 1)],
            "sinks has shape [1, 2, 1], which does not broadcast to [1, 4, 8]",
        ),
        ([HEADS] * 3 + [None, meta(1, 4, 1).half()], None),
        ([meta(1, 4, 2**31, 32), HEADS, HEADS], "q has a dimension longer than 1073741824"),
        ([HEADS, HEADS[:, :2], HEADS[:, :2]], None),
    ],
)
def test_domain(tensors, reason):
    assert attention.attention_declines(*tensors) == reason


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (meta(8, 8), "mask has 2 dimensions, not 4"),
        (meta(1, 1, 8, 8).long(), "mask is torch.int64, not bool, bfloat16, float16 or float32"),
        (meta(1, 1, 8, 8).half(), "mask is torch.float16, not bool, float32 or the dtype of q"),
        (torch.zeros(1, 1, 8, 8), "mask is on cpu but q is on meta"),
        (meta(1, 2, 8, 8), "mask has shape [1, 2, 8, 8], which does not broadcast to [1, 4, 8, 8]"),
        (meta(1, 1, 7, 8), "mask has 7 rows for 8 queries"),
        (meta(1, 1, 8, 1), "mask has shape [1, 1, 8, 1], not [1, 1, 8, 8]"),
        (meta(1, 4, 1, 8).bool(), None),
    ],
)
def test_domain_of_masks(mask, reason):
    assert attention.attention_declines(HEADS, HEADS, HEADS, mask) == reason


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_of_the_wrong_shape_is_refused(name):
    assert_refuses_wrong_shapes(getattr(attention, name), sample(name), name)


def test_a_mask_and_its_summary_come_together():
    q, k, v, mask, summary, *scoring = sample("attention_forward")
    with pytest.raises(ValueError, match="a mask needs its summary"):
        attention.attention_forward(q, k, v, mask, None, *scoring)
    with pytest.raises(ValueError, match="a summary but no mask"):
        attention.attention_forward(q, k, v, None, summary, *scoring)


def test_decoding_refuses_a_prompt():
    q = torch.zeros(1, 1, attention.MAX_DECODE_QUERIES + 1, 16)
    with pytest.raises(ValueError, match="17 queries are more than 16: use attention_forward"):
        attention.attention_decode(q, q, q, None, 1.0, 0.0, None, None, 0.0)


SIZES = dict(batch=2, heads=2, kv_heads=1, kv_length=40, head_size=32, causal=True)
TRAINING = AttentionWorkload(training=True, q_length=40, **SIZES)
WORKLOADS = [
    TRAINING,
    replace(TRAINING, causal=False, mask="padding"),
    replace(TRAINING, q_length=25, window=9, mask="padding"),
    replace(TRAINING, mask="bool", window=9),
    replace(TRAINING, mask="additive", softcap=2.0),
    DecodeWorkload(q_length=1, **SIZES),
    DecodeWorkload(q_length=4, mask="bool", **SIZES),
]
WITH_SINKS = [
    replace(TRAINING, sinks="bfloat16", value_size=16, window=9, mask="additive"),
    DecodeWorkload(q_length=2, sinks="float32", value_size=48, **SIZES),
]


@pytest.mark.parametrize("workload", WORKLOADS + WITH_SINKS)
def test_fused_matches_plain(workload):
    assert_fused_matches_plain(workload, runner_at("cpu"))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_flops_count_the_visible_scores(workload):
    q, k, v, *masks = replace(workload, head_size=40, training=False).inputs(torch.device("cpu"))
    (weights,) = replace(workload, head_size=40).plain(q, k, torch.eye(40).to(v).expand_as(v), *masks)
    assert workload.flops == (12 if workload.training else 4) * 32 * weights.count_nonzero()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("workload", [WORKLOADS[2], *map(extended, WORKLOADS[:2] + WORKLOADS[3:])])
def test_peers_compute_the_same(workload):
    workload = replace(workload, training=False, dtype="float32")
    tensors = workload.inputs(torch.device("cpu"))
    baselines = {
        name: baseline for name, baseline in workload.baselines().items() if name != "cudnn"
    }  # it has no CPU kernel
    assert "flex" in baselines
    with torch.compiler.set_stance("force_eager"):
        for baseline in baselines.values():
            torch.testing.assert_close(baseline(*tensors), workload.plain(*tensors))
