from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tpcompile_kernels import mlp
from tpcompile_kernels.mlp.backward import launch_backward
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.operands import MAX_ROW_STRIDE

from .support import (
    PLACES,
    STORAGES,
    TARGETS,
    NthCandidate,
    assert_as_accurate,
    assert_fused_matches_plain,
    assert_same_bits,
    far_apart,
    in_fp64,
    plain_results,
    random_tensor,
    runner_at,
)

MLP = MlpWorkload(training=True, tokens=70, width=72, hidden=88, bias=True)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("place", PLACES)
def test_matches_fp64(place, dtype):
    assert_fused_matches_plain(replace(MLP, dtype=dtype), runner_at(place))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", mlp.ACTIVATIONS)
def test_activations(activation, gated, dtype):
    assert_fused_matches_plain(
        replace(MLP, dtype=dtype, activation=activation, gated=gated), runner_at("cpu")
    )


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(
    ("place", "rank"), [*(("sm90", rank) for rank in range(4)), ("sm80", 0), ("sm80", 1)]
)
def test_every_tile(place, rank, gated):
    workload = replace(MLP, tokens=130, width=136, hidden=264, gated=gated, bias=not gated)
    assert_fused_matches_plain(workload, NthCandidate(TARGETS[place], rank))


@pytest.mark.quick
@pytest.mark.parametrize("training", [True, False])
def test_specialized_warps(training):
    runner = NthCandidate(TARGETS["sm90"], 0)
    offered = []

    def choose(kernel, problem, candidates):
        offered.extend(tile for tile in candidates if tile.specialized)
        return max(candidates, key=lambda tile: tile.specialized)

    runner.choose = choose
    assert_fused_matches_plain(replace(MLP, training=training, hidden=300, bias=False), runner)
    assert len(offered) == 1


@pytest.mark.parametrize(
    ("tokens", "gated", "training"), [(1, True, False), (16, True, True), (5, False, True), (20, True, True)]
)
@pytest.mark.parametrize("split", [True, False])
def test_few_tokens(tokens, gated, training, split):
    runner = NthCandidate(replace(TARGETS["sm90"], multiprocessors=12), 0)
    runner.choose = lambda kernel, problem, candidates: min(candidates, key=lambda t: bool(t.fill) != split)
    workload = replace(MLP, training=training, tokens=tokens, width=300, hidden=44, gated=gated)
    assert_fused_matches_plain(workload, runner)
    assert ("mlp_finish_kernel" in dict(runner.launches)) == split


@settings(max_examples=15)
@given(
    place=st.sampled_from(PLACES),
    tokens=st.integers(1, 140),
    width=st.integers(16, 140),
    hidden=st.integers(16, 140),
    gated=st.booleans(),
    bias=st.booleans(),
    transposed=st.booleans(),
)
def test_any_shape(place, **fields):
    assert_fused_matches_plain(replace(MLP, dtype="float16", **fields), runner_at(place))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("place", PLACES)
def test_strides(place, storage):
    def store(tensor):
        return STORAGES[storage](tensor) if tensor.ndim == 2 else tensor.repeat_interleave(2)[::2]

    assert_fused_matches_plain(replace(MLP, tokens=24, width=48, hidden=40), runner_at(place), store)


def backward_by_autograd(grad_out, w_down, gate, up):
    gate, up = gate.detach().requires_grad_(), up.detach().requires_grad_()
    hidden = torch.nn.functional.silu(gate) * up
    return *torch.autograd.grad(hidden @ w_down.T, (gate, up), grad_out), hidden


@pytest.mark.parametrize(
    ("tokens", "store"),
    [
        *(pytest.param(24, store, id=name) for name, store in STORAGES.items()),
        pytest.param(514, lambda tensor: far_apart(tensor, 0, MAX_ROW_STRIDE), id="past element 2^31"),
    ],
)
def test_backward_reads_strided_gate_and_up(tokens, store):
    grad_out, w_down = (random_tensor("cpu", torch.bfloat16, rows, 16) for rows in (tokens, 16))
    tensors = (grad_out, w_down, *(store(torch.randn_like(grad_out)) for _ in range(2)))
    results = launch_backward(runner_at("sm90"), *tensors, "silu")
    assert_as_accurate(results, backward_by_autograd(*tensors), backward_by_autograd(*in_fp64(*tensors)))


@pytest.mark.quick
@pytest.mark.parametrize("empty", ["tokens", "width", "hidden"])
def test_empty_shards(empty):
    workload = replace(MLP, dtype="float32", **{empty: 0})
    inputs = workload.inputs(torch.device("cpu"))
    grads = [torch.randn_like(result) for result in workload.plain(*inputs)]
    results = workload.fused(runner_at("cpu"), inputs, grads)
    torch.testing.assert_close(results, plain_results(workload, inputs, grads))


@pytest.mark.parametrize("activation", mlp.ACTIVATIONS)
def test_saturated_gates_stay_finite(activation):
    gate = torch.tensor([[-1e4, -100.0, 0.0, 100.0, 1e4]])
    results = mlp.mlp_backward(torch.ones(1, 1), torch.ones(1, 5), gate, torch.ones(1, 5), activation)
    torch.testing.assert_close(results, (torch.tensor([[0, 0, 0.5, 1, 1]]), gate.relu(), gate.relu()))


@pytest.mark.quick
def test_inference_saves_nothing():
    x, w_gate, w_up, _, b_gate, *_ = replace(MLP, training=False).inputs(torch.device("cpu"))
    arguments, nothing = (x, w_gate, w_up, b_gate, None, "silu"), x.new_empty(0)
    expected = (mlp.mlp_forward(*arguments, True)[0], nothing, nothing)
    assert_same_bits(mlp.mlp_forward(*arguments, False), expected)
