from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pool import extended
from tpcompile_kernels.attention import attention_mask_summary_reference
from tpcompile_kernels.attention.backward import launch_backward
from tpcompile_kernels.attention.forward import launch_forward
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.attention.summary import launch_summary
from tpcompile_kernels.runtime import Interpreter

from .attention_support import additive, check, inputs, left_padded, with_kernels
from .support import PLACES, STORAGES, TARGETS, assert_same_bits, far_apart, runner_at

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LEAST = torch.finfo(FP32).min


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("place", PLACES)
def test_left_padding(place, kind):
    visible = left_padded(141, 70)
    mask = visible if kind == "bool" else additive(visible, BF16)
    check(runner_at(place), inputs(place, BF16, heads=1, q_length=141), mask=mask)


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_rows_of_minus_infinity_give_zeros(dtype, kind):
    visible = left_padded(40, 7, 40)
    mask = visible if kind == "bool" else additive(visible, dtype, -torch.inf)
    results = check(runner_at("cpu"), inputs("cpu", dtype, batch=2), mask=mask)
    assert not any(result[0, :, :7].any() or result[1].any() for result in results)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (FP32, {"mask": additive(left_padded(270, 20), FP32)}),
        (BF16, {"mask": additive(left_padded(270, 20), FP32)}),
        (BF16, {"mask": additive(left_padded(270, 20), BF16), "softcap": 5.0}),
        (FP32, {"mask": left_padded(270, 20), "fill": LEAST}),
        (FP32, {"mask": left_padded(270, 20), "fill": -1e9}),
    ],
)
def test_a_huge_finite_bias_gives_uniform_weights(dtype, options):
    tensors = inputs("cpu", dtype, heads=1, q_length=270)
    out, dq, *_ = check(runner_at("cpu"), tensors, **options)
    torch.testing.assert_close(out[:, :, :20], tensors[3].mean(2, keepdim=True).expand(-1, -1, 20, -1))
    assert dq[:, :, :20].any() == options["mask"].is_floating_point()


@pytest.mark.parametrize("fill", [extended(-3.0), 0.0, 2.0])
def test_a_small_fill_keeps_its_weight(fill):
    check(
        runner_at("sm90"), inputs("sm90", FP16, heads=1, q_length=140), mask=left_padded(140, 70), fill=fill
    )


def test_scores_can_outweigh_a_moderate_bias():
    grad_out, q, k, v = inputs("sm90", BF16, heads=1, q_length=20, kv_length=200)
    q += 8
    k[:, :, 150] = 512
    mask = additive(torch.arange(200).expand(1, 1, 1, -1) < 64, FP32, -1e4)
    out, *_ = with_kernels(runner_at("sm90"), grad_out, q, k, v, mask=mask)
    assert torch.equal(out, v[:, :, 150:151].expand_as(out))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 1), (1, 6, 1), (1, 1, 21), (2, 6, 21)], ids=str)
def test_a_bias_broadcasts(shape):
    tensors = inputs("cpu", FP32, batch=2, heads=6, kv_heads=2, q_length=21, kv_length=27)
    check(runner_at("cpu"), tensors, mask=torch.randn(*shape, 27), lowest=-4)


def test_heads_of_one_group_may_see_different_blocks():
    mask = torch.arange(192)[:, None] // 64 == torch.tensor([1, 2, 0])[:, None, None]
    tensors = inputs("sm90", FP16, heads=3, q_length=192, kv_length=128, head_size=16)
    check(Interpreter(replace(TARGETS["sm90"], multiprocessors=1)), tensors, mask=mask.expand(1, 3, 192, 128))


@settings(max_examples=5)
@given(
    place=st.sampled_from(["cpu", "sm90"]),
    q_length=st.integers(20, 150),
    kv_length=st.integers(20, 300),
    hole=st.tuples(st.integers(0, 300), st.integers(0, 200)),
    lowest=st.none() | st.integers(-100, -10),
    highest=st.none() | st.integers(0, 200),
    hidden=st.sampled_from([None, -torch.inf, LEAST]),
)
def test_any_hole_within_any_bounds(place, q_length, kv_length, hole, lowest, highest, hidden):
    mask = torch.ones(1, 1, q_length, kv_length, dtype=torch.bool)
    mask[..., 8:, hole[0] : sum(hole)] = False
    mask = mask if hidden is None else additive(mask, FP32, hidden)
    runner = runner_at(place)
    summary = (mask, q_length, lowest, highest, -torch.inf)
    assert torch.equal(launch_summary(runner, *summary), attention_mask_summary_reference(*summary))
    tensors = inputs(place, FP16, heads=1, q_length=q_length, kv_length=kv_length, head_size=16)
    check(runner, tensors, mask=mask, lowest=lowest, highest=highest)


@pytest.mark.parametrize("q_length", [50, extended(2100)])
def test_a_summary_of_many_steps_equals_its_reference(q_length):
    """The visible keys come only in a later step."""
    visible = torch.zeros(1, 1, q_length, 600, dtype=torch.bool)
    visible[..., -40:, 300:590] = True
    summary = (additive(visible, BF16), q_length, None, 600 - q_length, 0.0)
    assert torch.equal(
        launch_summary(runner_at("sm90"), *summary), attention_mask_summary_reference(*summary)
    )


@pytest.mark.parametrize("hidden", [-torch.inf, LEAST, -1e9])
def test_hidden_blocks_are_skipped_and_plain_ones_leave_the_mask_unread(hidden):
    runner = runner_at("sm90")
    grad_out, q, k, v = inputs("sm90", BF16, heads=1, q_length=64, kv_length=600, head_size=128)
    mask = additive((torch.arange(600) // 50 - 6).abs().expand(1, 1, 64, -1) < 3, FP32, hidden)  # 200 to 450
    scoring = Scoring(mask, launch_summary(runner, mask, 64, None, None, 0.0), scale=0.1)

    def results():
        out, lse = launch_forward(runner, q, k, v, scoring)
        return out, *launch_backward(runner, grad_out, q, k, v, out, lse, scoring)

    expected = results()
    mask[..., 256:384] = torch.nan
    for keys in (slice(0, 128), slice(512, None)):
        k[:, :, keys] = v[:, :, keys] = mask[..., keys] = torch.nan
    assert_same_bits(results(), expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_the_strides_of_a_mask_change_nothing(storage):
    mask = STORAGES[storage](torch.randn(2, 2, 21, 21))
    tensors, runner = inputs("cpu", BF16, batch=2, q_length=21), runner_at("cpu")
    assert_same_bits(
        with_kernels(runner, *tensors, mask=mask), with_kernels(runner, *tensors, mask=mask.contiguous())
    )


@pytest.mark.parametrize(("dimension", "stride"), [(0, 2**30), (2, 2**27), (3, 2**27)])
def test_a_mask_past_element_2_to_the_31(dimension, stride):
    mask = torch.rand(3, 1, 20, 20) < 0.7
    tensors, runner = inputs("cpu", BF16, batch=3, heads=1, q_length=20), runner_at("cpu")
    assert_same_bits(
        with_kernels(runner, *tensors, mask=far_apart(mask, dimension, stride)),
        with_kernels(runner, *tensors, mask=mask),
    )


@pytest.mark.parametrize("shape", [(0, 1, 5, 5), (1, 1, 0, 5), (1, 1, 5, 0)], ids=str)
def test_empty_masks(shape):
    tensors = inputs("cpu", FP32, batch=shape[0], q_length=shape[2], kv_length=shape[3])
    results = with_kernels(runner_at("cpu"), *tensors, mask=torch.zeros(shape))
    assert_same_bits(results, map(torch.zeros_like, tensors))
