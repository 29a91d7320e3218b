import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pool import extended
from tpcompile_kernels.attention.forward import launch_forward
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.runtime import Interpreter

from .attention_support import CAUSAL, check, inputs, with_kernels
from .support import (
    DTYPES,
    PLACES,
    STORAGES,
    TARGETS,
    NthCandidate,
    assert_same_bits,
    far_apart,
    random_tensor,
    runner_at,
)


@pytest.mark.quick
@pytest.mark.parametrize("highest", [0, None])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", PLACES)
def test_matches_fp64(place, dtype, highest):
    check(runner_at(place), inputs(place, dtype, q_length=70), highest=highest)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("head_size", [20, extended(16), extended(64), extended(80), 128, extended(256)])
@pytest.mark.parametrize("place", PLACES)
def test_head_sizes(place, head_size, dtype):
    length = 140 if dtype == torch.bfloat16 else 40 if head_size > 64 else 70
    check(runner_at(place), inputs(place, dtype, heads=1, q_length=length, head_size=head_size), **CAUSAL)


@pytest.mark.parametrize("highest", [0, None])
@pytest.mark.parametrize(
    ("q_length", "kv_length"), [(1, 300), (300, 7), extended(129, 257), extended(256, 256)]
)
@pytest.mark.parametrize("place", PLACES)
def test_lengths(place, q_length, kv_length, highest):
    tensors = inputs(place, torch.float16, heads=1, q_length=q_length, kv_length=kv_length)
    if highest == 0 and q_length == 1:
        out, _ = launch_forward(runner_at(place), *tensors[1:], Scoring(scale=0.2, highest=highest))
        assert torch.equal(out, tensors[3][:, :, :1])
    else:
        check(runner_at(place), tensors, highest=highest)


def test_one_past_a_power_of_two():
    check(runner_at("cpu"), inputs("cpu", torch.bfloat16, q_length=1025), **CAUSAL)


@pytest.mark.parametrize("multiprocessors", [1, 5, 132])
def test_a_group_split_over_programs(multiprocessors):
    runner = Interpreter(replace(TARGETS["sm90"], multiprocessors=multiprocessors))
    check(runner, inputs("cpu", torch.bfloat16, batch=2, heads=12, kv_heads=2), **CAUSAL)


@pytest.mark.extended
@settings(max_examples=15)
@given(
    place=st.sampled_from(PLACES),
    batch=st.integers(1, 2),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    q_length=st.integers(8, 140),
    kv_length=st.integers(8, 140),
    head_size=st.integers(16, 256),
    highest=st.sampled_from([0, None]),
)
def test_any_shape(place, kv_heads, group, highest, **sizes):
    tensors = inputs(place, torch.bfloat16, heads=kv_heads * group, kv_heads=kv_heads, **sizes)
    check(runner_at(place), tensors, highest=highest)


@pytest.mark.parametrize("scale", [-30.0, 0.0, 30.0])
def test_scales(scale):
    tensors = inputs("cpu", torch.bfloat16, q_length=300)
    check(runner_at("cpu"), tensors, scale=scale)


def test_keys_past_the_end_do_not_outweigh_very_negative_scores():
    grad_out, q, k, v = inputs("cpu", torch.bfloat16)
    check(runner_at("cpu"), [grad_out, q + 6, k - 6, v])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("place", PLACES)
def test_strides_change_nothing(place, storage):
    stored = [STORAGES[storage](tensor) for tensor in inputs(place, torch.bfloat16, batch=2, q_length=20)]
    dense = [tensor.contiguous() for tensor in stored]
    runner = runner_at(place)
    assert_same_bits(with_kernels(runner, *stored, **CAUSAL), with_kernels(runner, *dense, **CAUSAL))


@pytest.mark.parametrize("place", PLACES)
def test_a_batch_past_element_2_to_the_31(place):
    q = random_tensor(place, torch.bfloat16, 3, 1, 20, 16)
    runner = runner_at(place)
    assert_same_bits(
        with_kernels(runner, *[far_apart(q, 0, 2**30)] * 4, **CAUSAL),
        with_kernels(runner, *[q] * 4, **CAUSAL),
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"heads": 0, "kv_heads": 0}, {"q_length": 0, "kv_length": 5}, {"kv_length": 0}]
)
def test_empty_shards_give_zeros(sizes):
    tensors = inputs("cpu", torch.float32, **sizes)
    results = with_kernels(runner_at("cpu"), *tensors, **CAUSAL)
    assert_same_bits(results, map(torch.zeros_like, tensors))


@pytest.mark.quick
@pytest.mark.parametrize("highest", [0, None])
def test_lse_is_in_base_2(highest):
    _, q, k, v = inputs("cpu", torch.float32, q_length=300)
    scores = 0.2 * q.double() @ k.double().mT
    if highest == 0:
        scores += torch.full((300, 300), -torch.inf).triu(1)
    torch.testing.assert_close(
        launch_forward(runner_at("cpu"), q, k, v, Scoring(scale=0.2, highest=highest))[1],
        (scores.logsumexp(3) / math.log(2)).float(),
    )


@pytest.mark.parametrize(
    ("lowest", "highest"),
    [(-30, 0), (-200, 60), (5, None), (None, -170), (0, 0), (3, 2), (-(2**40), 2**40), (2**40, None)],
)
@pytest.mark.parametrize("place", ["cpu", extended("sm90")])
def test_bounds(place, lowest, highest):
    tensors = inputs(place, torch.float16, heads=1, q_length=270, kv_length=300, head_size=16)
    if (lowest, highest) == (0, 0):  # a single key takes all the weight
        out, *_, dv = with_kernels(runner_at(place), *tensors, lowest=0, highest=0)
        assert_same_bits([out, dv[:, :, :270]], [tensors[3][:, :, :270], tensors[0]])
    else:
        check(runner_at(place), tensors, lowest=lowest, highest=highest)


@pytest.mark.parametrize("place", PLACES)
def test_blocks_outside_a_window_are_not_read(place):
    tensors = inputs(place, torch.bfloat16, heads=1, q_length=20, kv_length=900, head_size=16)
    window = {"lowest": 300, "highest": 400}
    expected = with_kernels(runner_at(place), *tensors, **window)
    for tensor in tensors[2:]:
        tensor[:, :, :256] = tensor[:, :, 512:] = torch.nan
    assert_same_bits(with_kernels(runner_at(place), *tensors, **window), expected)


@pytest.mark.parametrize("softcap", [0.5, 3.0, 50.0, 1e6])
@pytest.mark.parametrize("dtype", DTYPES)
def test_soft_caps(dtype, softcap):
    """The largest cap would show a tanh that cancels near 0."""
    tensors = inputs("cpu", dtype, q_length=70, kv_length=300)
    if dtype == torch.float16 and softcap == 1e6:
        softcap = 1e3  # eager's own quotients would be subnormal
    check(runner_at("cpu"), tensors, softcap=softcap, highest=230)


@pytest.mark.parametrize("place", PLACES)
def test_the_widest_head(place):
    check(runner_at(place), inputs(place, torch.bfloat16, heads=1, q_length=70, head_size=256), softcap=5.0)


def test_a_saturated_cap_stays_finite():
    check(runner_at("cpu"), inputs("cpu", torch.bfloat16), softcap=2.0, scale=-40.0)


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (1, CAUSAL),
        (2, {"lowest": -100, "highest": -20}),
        (0, {"mask": torch.arange(300).expand(1, 1, 1, -1) > 70, "highest": 150}),
        (1, {"mask": torch.arange(300).expand(1, 1, 1, -1) > 70, "highest": 150}),
        (0, {"softcap": 5.0}),
        extended(1, {"softcap": 5.0}),
    ],
)
def test_every_hopper_candidate(rank, options):
    tensors = inputs("cpu", torch.bfloat16, q_length=150, kv_length=300, head_size=128)
    check(NthCandidate(TARGETS["sm90"], rank), tensors, **options)
