from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from tests.triton_kernels.support import (
    DTYPES,
    PLACES,
    STORAGES,
    TARGETS,
    assert_as_accurate,
    assert_same_bits,
    far_apart,
    in_fp64,
    random_tensor,
    runner_at,
)
from tpcompile_kernels.attention import attention_backward_twin, attention_forward_twin
from tpcompile_kernels.attention.backward import launch_backward
from tpcompile_kernels.attention.forward import launch_forward
from tpcompile_kernels.runtime import Interpreter


def inputs(place, dtype, *, batch=1, heads=2, kv_heads=1, q_length=40, kv_length=None, head_size=32):
    """grad_out, q, k and v, stored as the projections leave them."""
    q_shape = (batch, q_length, heads, head_size)
    kv_shape = (batch, q_length if kv_length is None else kv_length, kv_heads, head_size)
    shapes = (q_shape, q_shape, kv_shape, kv_shape)
    return [random_tensor(place, dtype, *shape).transpose(1, 2) for shape in shapes]


def with_kernels(runner, grad_out, q, k, v, scale, causal):
    out, lse = launch_forward(runner, q, k, v, scale, causal)
    return out, *launch_backward(runner, grad_out, q, k, v, out, lse, scale, causal)


def with_pytorch(grad_out, q, k, v, scale, causal):
    leaves = [tensor.contiguous().detach().requires_grad_() for tensor in (q, k, v)]
    out = scaled_dot_product_attention(*leaves, scale=scale, is_causal=causal, enable_gqa=True)
    return out, *torch.autograd.grad(out, leaves, grad_out)


def check(runner, tensors, causal, scale=None):
    scale = tensors[1].shape[3] ** -0.5 if scale is None else scale
    assert_as_accurate(
        with_kernels(runner, *tensors, scale, causal),
        with_pytorch(*tensors, scale, causal),
        with_pytorch(*in_fp64(*tensors), scale, causal),
    )


@pytest.mark.quick
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", PLACES)
def test_matches_fp64(place, dtype, causal):
    check(runner_at(place), inputs(place, dtype, q_length=70), causal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("head_size", [16, 20, 64, 80, 128, 256])
@pytest.mark.parametrize("place", PLACES)
def test_head_sizes(place, head_size, dtype):
    length = 140 if dtype == torch.bfloat16 else 40 if head_size > 64 else 70
    check(runner_at(place), inputs(place, dtype, heads=1, q_length=length, head_size=head_size), causal=True)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("q_length", "kv_length"), [(1, 300), (300, 7), (129, 257), (256, 256)])
@pytest.mark.parametrize("place", PLACES)
def test_lengths(place, q_length, kv_length, causal):
    tensors = inputs(place, torch.float16, heads=1, q_length=q_length, kv_length=kv_length)
    if causal and q_length == 1:
        out, _ = launch_forward(runner_at(place), *tensors[1:], 0.2, causal)
        assert torch.equal(out, tensors[3][:, :, :1])
    else:
        check(runner_at(place), tensors, causal)


def test_one_past_a_power_of_two():
    check(runner_at("cpu"), inputs("cpu", torch.bfloat16, q_length=1025), causal=True)


@pytest.mark.parametrize("multiprocessors", [1, 5, 132])
def test_a_group_split_over_programs(multiprocessors):
    runner = Interpreter(replace(TARGETS["sm90"], multiprocessors=multiprocessors))
    check(runner, inputs("cpu", torch.bfloat16, batch=2, heads=12, kv_heads=2), causal=True)


@settings(max_examples=15)
@given(
    place=st.sampled_from(PLACES),
    batch=st.integers(1, 2),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    q_length=st.integers(8, 140),
    kv_length=st.integers(8, 140),
    head_size=st.integers(16, 256),
    causal=st.booleans(),
)
def test_any_shape(place, kv_heads, group, causal, **sizes):
    tensors = inputs(place, torch.bfloat16, heads=kv_heads * group, kv_heads=kv_heads, **sizes)
    check(runner_at(place), tensors, causal)


@pytest.mark.parametrize("scale", [-30.0, 0.0, 30.0])
def test_scales(scale):
    tensors = inputs("cpu", torch.bfloat16, q_length=300)
    check(runner_at("cpu"), tensors, causal=False, scale=scale)


def test_keys_past_the_end_do_not_outweigh_very_negative_scores():
    grad_out, q, k, v = inputs("cpu", torch.bfloat16)
    check(runner_at("cpu"), [grad_out, q + 6, k - 6, v], causal=False)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("place", PLACES)
def test_strides_change_nothing(place, storage):
    stored = [STORAGES[storage](tensor) for tensor in inputs(place, torch.bfloat16, batch=2, q_length=20)]
    dense = [tensor.contiguous() for tensor in stored]
    runner = runner_at(place)
    assert_same_bits(with_kernels(runner, *stored, 0.2, True), with_kernels(runner, *dense, 0.2, True))


@pytest.mark.parametrize("place", PLACES)
def test_a_batch_past_element_2_to_the_31(place):
    q = random_tensor(place, torch.bfloat16, 3, 1, 20, 16)
    runner = runner_at(place)
    assert_same_bits(
        with_kernels(runner, *[far_apart(q, 0, 2**30)] * 4, 0.2, True),
        with_kernels(runner, *[q] * 4, 0.2, True),
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"heads": 0, "kv_heads": 0}, {"q_length": 0, "kv_length": 5}, {"kv_length": 0}]
)
def test_empty_shards_give_zeros(sizes):
    tensors = inputs("cpu", torch.float32, **sizes)
    results = with_kernels(runner_at("cpu"), *tensors, 0.2, True)
    assert_same_bits(results, map(torch.zeros_like, tensors))


@pytest.mark.quick
@pytest.mark.parametrize("causal", [True, False])
def test_lse_is_a_natural_log(causal):
    _, q, k, v = inputs("cpu", torch.float32, q_length=300)
    scores = 0.2 * q.double() @ k.double().mT
    if causal:
        scores += torch.full((300, 300), -torch.inf).triu(1)
    torch.testing.assert_close(
        launch_forward(runner_at("cpu"), q, k, v, 0.2, causal)[1], scores.logsumexp(3).float()
    )


@pytest.mark.quick
@pytest.mark.parametrize("causal", [True, False])
def test_twins_are_attention(causal):
    grad_out, q, k, v = inputs("cpu", torch.float64, heads=6, kv_heads=2, kv_length=25)
    out, lse = attention_forward_twin(q, k, v, 0.3, causal)
    gradients = attention_backward_twin(grad_out, q, k, v, out, lse, 0.3, causal)
    torch.testing.assert_close((out, *gradients), with_pytorch(grad_out, q, k, v, 0.3, causal))
