import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear, silu

from tests.triton_kernels.support import (
    DTYPES,
    PLACES,
    STORAGES,
    assert_as_accurate,
    assert_same_bits,
    far_apart,
    in_fp64,
    random_tensor,
    runner_at,
)
from tpcompile_kernels import mlp
from tpcompile_kernels.mlp.activation import launch_backward
from tpcompile_kernels.mlp.backward import launch_backward_input, launch_backward_weight
from tpcompile_kernels.mlp.forward import launch_forward
from tpcompile_kernels.mlp.tiles import candidate_tiles
from tpcompile_kernels.operands import MAX_ROW_STRIDE


def inputs(place, dtype, tokens=70, features=88, width=72, bias=True):
    """grad_hidden, x, both weights and both biases."""
    weights = [random_tensor(place, dtype, features, width) / max(width, 1) ** 0.5 for _ in range(2)]
    biases = [random_tensor(place, dtype, features) if bias else None for _ in range(2)]
    return [*(random_tensor(place, dtype, tokens, size) for size in (features, width)), *weights, *biases]


def with_kernels(runner, grad_hidden, x, w_gate, w_up, b_gate, b_up):
    hidden, gate, up = launch_forward(runner, x, w_gate, w_up, b_gate, b_up, True)
    gradients = launch_backward(runner, grad_hidden, gate, up)
    grad_x = launch_backward_input(runner, *gradients, w_gate, w_up)
    return hidden, gate, up, *gradients, grad_x, *launch_backward_weight(runner, *gradients, x)


def with_pytorch(grad_hidden, x, w_gate, w_up, b_gate, b_up):
    x, w_gate, w_up = (tensor.detach().requires_grad_() for tensor in (x, w_gate, w_up))
    gate, up = linear(x, w_gate, b_gate), linear(x, w_up, b_up)
    hidden = silu(gate) * up
    return hidden, gate, up, *torch.autograd.grad(hidden, (gate, up, x, w_gate, w_up), grad_hidden)


def check(place, tensors):
    results = with_kernels(runner_at(place), *tensors)
    assert_as_accurate(results, with_pytorch(*tensors), with_pytorch(*in_fp64(*tensors)))


@pytest.mark.quick
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", PLACES)
def test_matches_fp64(place, dtype, bias):
    check(place, inputs(place, dtype, bias=bias))


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("place", ["sm90", "sm80"])
def test_every_tile(place, rank, monkeypatch):
    def one_candidate(*problem):
        candidates = candidate_tiles(*problem)
        return [candidates[rank % len(candidates)]]

    monkeypatch.setattr("tpcompile_kernels.mlp.tiles.candidate_tiles", one_candidate)
    check(place, inputs(place, torch.bfloat16, tokens=130, features=136, width=264))


@pytest.mark.parametrize("place", PLACES)
def test_more_rows_of_tiles_than_one_band(place):
    check(place, inputs(place, torch.bfloat16, tokens=1200, features=136, width=16))


@settings(max_examples=20)
@given(
    place=st.sampled_from(PLACES),
    tokens=st.integers(1, 140),
    features=st.integers(16, 140),
    width=st.integers(16, 140),
    bias=st.booleans(),
)
def test_any_shape(place, **sizes):
    check(place, inputs(place, torch.float16, **sizes))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("place", PLACES)
def test_strides(place, storage):
    *matrices, b_gate, b_up = inputs(place, torch.bfloat16, tokens=24, features=40, width=48)
    biases = [bias.repeat_interleave(2)[::2] for bias in (b_gate, b_up)]
    check(place, [*map(STORAGES[storage], matrices), *biases])


@pytest.mark.parametrize("transposed", [2, 3], ids=["gate", "up"])
def test_weights_stored_in_different_orders(transposed):
    tensors = inputs("sm90", torch.bfloat16)
    tensors[transposed] = STORAGES["transposed"](tensors[transposed])
    check("sm90", tensors)


def test_one_bias():
    check("cpu", [*inputs("cpu", torch.bfloat16)[:5], None])


@pytest.mark.parametrize("row_stride", [MAX_ROW_STRIDE, 2**30])
@pytest.mark.parametrize("place", PLACES)
def test_a_row_past_element_2_to_the_31(place, row_stride):
    grad_hidden, x, *rest = inputs(place, torch.bfloat16, 2**31 // row_stride + 2, features=16, width=16)
    check(place, [grad_hidden, far_apart(x, 0, row_stride), *rest])


@pytest.mark.quick
@pytest.mark.parametrize("empty", ["tokens", "features", "width"])
def test_empty_shards(empty):
    tensors = inputs("cpu", torch.float32, **{empty: 0})
    torch.testing.assert_close(with_kernels(runner_at("cpu"), *tensors), with_pytorch(*tensors))


@pytest.mark.parametrize("place", PLACES)
def test_sums_are_kept_in_fp32(place):
    runner, ones = runner_at(place), random_tensor(place, torch.bfloat16, 1025, 8).fill_(1)
    terms = torch.zeros_like(ones)
    terms[::512] = 1
    terms[0] = 256  # in bf16, 256 + 1 is 256
    sums = [
        *launch_forward(runner, terms.T, ones.T, ones.T, None, None, True)[1:],
        launch_backward_input(runner, terms.T, terms.T, ones, ones) / 2,
        *launch_backward_weight(runner, terms, terms, ones),
    ]
    assert torch.stack(sums).unique().tolist() == [258]


def test_saturated_gates_stay_finite():
    gate = torch.tensor([[-1e4, -100.0, 0.0, 100.0, 1e4]])
    grad_gate, grad_up = mlp.swiglu_backward(torch.ones(1, 5), gate, torch.ones(1, 5))
    torch.testing.assert_close(grad_gate, torch.tensor([[0, 0, 0.5, 1, 1]]))
    torch.testing.assert_close(grad_up, gate.relu())


@pytest.mark.quick
def test_inference_saves_nothing():
    _, *tensors = inputs("cpu", torch.bfloat16)
    nothing = torch.empty(0, dtype=torch.bfloat16)
    expected = (mlp.swiglu_forward(*tensors, True)[0], nothing, nothing)
    assert_same_bits(mlp.swiglu_forward(*tensors, False), expected)


@pytest.mark.quick
def test_twins_are_swiglu():
    grad_hidden, x, w_gate, w_up, *biases = tensors = inputs("cpu", torch.float64)
    hidden, gate, up = mlp.swiglu_forward_twin(x, w_gate, w_up, *biases, True)
    gradients = mlp.swiglu_backward_twin(grad_hidden, gate, up)
    grad_x = mlp.swiglu_backward_input_twin(*gradients, w_gate, w_up)
    results = (hidden, gate, up, *gradients, grad_x, *mlp.swiglu_backward_weight_twin(*gradients, x))
    torch.testing.assert_close(results, with_pytorch(*tensors))
