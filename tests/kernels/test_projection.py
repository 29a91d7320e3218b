from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from tpcompile_kernels.operands import MAX_ROW_STRIDE
from tpcompile_kernels.projection import qkv_forward_reference
from tpcompile_kernels.projection.backward import launch_backward_input, launch_backward_weight
from tpcompile_kernels.projection.forward import launch_qkv
from tpcompile_kernels.projection.rotary import Rotary
from tpcompile_kernels.projection.workloads import QkvWorkload, SkinnyWorkload
from tpcompile_kernels.runtime import H100, MI300, Runner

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

BF16 = torch.bfloat16
QKV = QkvWorkload(
    training=True, tokens=70, width=72, features=(96, 32, 40), bias=True, rotated=2, head_size=32
)
# With this many multiprocessors, the tiles that may split a sum do so.
WIDE = {place: replace(TARGETS[place], multiprocessors=24) for place in ("sm90", "sm80")}


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("place", PLACES)
def test_matches_fp64(place, dtype):
    assert_fused_matches_plain(replace(QKV, dtype=dtype), runner_at(place))


@pytest.mark.parametrize(
    ("place", "rank"), [*(("sm90", rank) for rank in range(4)), ("sm80", 0), ("sm80", 1)]
)
def test_every_tile(place, rank):
    workload = replace(QKV, tokens=130, width=136, features=(384, 128, 72), head_size=128)
    assert_fused_matches_plain(workload, NthCandidate(TARGETS[place], rank))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("place", "rank"), [("sm90", 0), ("sm90", 1), ("sm90", 2), ("sm80", 0), ("sm80", 1)])
def test_every_skinny_tile(place, rank, dtype):
    workload = SkinnyWorkload(dtype=dtype, tokens=5, width=600, features=44, bias=True, transposed=rank == 1)
    assert_fused_matches_plain(workload, NthCandidate(WIDE[place], rank))


@pytest.mark.quick
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_split_sum_is_finished_with_bias_and_rope(tokens, interleaved):
    workload = replace(QKV, training=False, tokens=tokens, width=300, rotary_size=12, interleaved=interleaved)
    runner = NthCandidate(WIDE["sm90"], 0)
    runner.choose = lambda kernel, problem, candidates: next(tile for tile in candidates if tile.fill)
    assert_fused_matches_plain(workload, runner)
    (_, programs), (second, _) = runner.launches
    assert programs > 4 and second == "projection_finish_kernel"


def rope_by_definition(y, cos, sin, head_size, interleaved):
    out, size = y.clone(), cos.shape[1]
    rows = torch.arange(len(y), device=y.device) % len(cos)
    for column in range(y.shape[1]):
        if (j := column % head_size) < size:
            partner = column - j + (j ^ 1 if interleaved else (j + size // 2) % size)
            out[:, column] = y[:, column] * cos[rows, j] + y[:, partner] * sin[rows, j]
    return out


@pytest.mark.parametrize(
    ("head_size", "size", "interleaved", "launches"),
    [
        (16, 16, False, 1),
        (64, 64, False, 1),
        (256, 256, False, 1),
        (64, 16, False, 1),
        (128, 64, False, 1),
        (96, 32, False, 1),
        (128, 128, True, 1),
        (80, 20, True, 1),
        (96, 96, False, 2),
        (80, 32, False, 2),
        (18, 6, False, 2),
    ],
)
@pytest.mark.parametrize("table_dtype", [BF16, torch.float32], ids=str)
def test_rope(head_size, size, interleaved, launches, table_dtype):
    """The tables are arbitrary and shorter than x, and only one projection has a bias."""
    x = random_tensor("cpu", BF16, 21, 16)
    weights = [random_tensor("cpu", BF16, heads * head_size, 16) for heads in (4, 1, 1)]
    biases = [None, random_tensor("cpu", BF16, head_size), None]
    cos, sin = (random_tensor("cpu", table_dtype, size, 7).T for _ in range(2))

    def by_definition(x, cos, sin, *layers):
        q, k, v = map(linear, [x] * 3, layers[:3], layers[3:])
        return [*(rope_by_definition(y, cos, sin, head_size, interleaved) for y in (q, k)), v]

    tensors = (x, cos, sin, *weights, *biases)
    runner = NthCandidate(TARGETS["sm90"], 0)
    runner.choose = lambda kernel, problem, candidates: max(candidates, key=lambda tile: tile.columns)
    results = launch_qkv(runner, x, weights, biases, Rotary(cos, sin, 2, head_size, interleaved))
    expected = by_definition(*tensors), by_definition(*in_fp64(*tensors))
    assert_as_accurate(results, *expected)
    assert_as_accurate(
        qkv_forward_reference(x, weights, biases, cos, sin, 2, head_size, interleaved), *expected
    )
    assert len(runner.launches) == launches


def test_columns_that_do_not_turn_ignore_an_infinite_neighbour():
    x, weight, bias = torch.ones(20, 16), torch.ones(16, 16), torch.zeros(16)
    bias[9] = torch.inf
    rotary = Rotary(torch.ones(1, 8), torch.zeros(1, 8), 1, 16, False)
    for result in launch_qkv(runner_at("sm90"), x, [weight] * 2, [bias] * 2, rotary):
        assert_same_bits([result], [linear(x, weight, bias)])


@settings(max_examples=15)
@given(
    place=st.sampled_from(PLACES),
    tokens=st.integers(1, 140),
    width=st.integers(16, 140),
    features=st.lists(st.integers(16, 140), min_size=1, max_size=3).map(tuple),
    bias=st.booleans(),
    transposed=st.booleans(),
)
def test_any_shape(place, **fields):
    assert_fused_matches_plain(QkvWorkload(dtype="float16", training=True, **fields), runner_at(place))


def test_more_rows_of_tiles_than_one_band():
    workload = QkvWorkload(training=True, tokens=1100, width=16, features=(16, 16))
    assert_fused_matches_plain(workload, runner_at("sm90"))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("place", PLACES)
def test_strides(place, storage):
    def store(tensor):
        return STORAGES[storage](tensor) if tensor.ndim == 2 else tensor.repeat_interleave(2)[::2]

    workload = replace(QKV, tokens=24, width=48, features=(32, 40), rotated=1)
    assert_fused_matches_plain(workload, runner_at(place), store)


@pytest.mark.parametrize("transposed", [False, True])
def test_slices_of_a_fused_weight_are_read_in_place(transposed):
    x, whole = torch.randn(20, 32), torch.randn(32, 96).T if transposed else torch.randn(96, 32)
    weights, seen = whole.split([48, 24, 24]), {}
    runner = NthCandidate(TARGETS["sm90"], 0)
    runner.launch = lambda kernel, programs, **arguments: seen.update(arguments)
    launch_qkv(runner, x, weights, [None] * 3)
    assert [seen[f"weight{i}"].base.data_ptr() for i in range(3)] == [w.data_ptr() for w in weights]
    results = launch_qkv(runner_at("sm90"), x, weights, [None] * 3)
    torch.testing.assert_close(torch.cat(results, 1), linear(x, whole))


def test_weights_stored_in_different_orders():
    def store(tensor):
        return STORAGES["transposed"](tensor) if tensor.shape == (32, 72) else tensor

    assert_fused_matches_plain(QKV, runner_at("sm90"), store)


@pytest.mark.parametrize("row_stride", [MAX_ROW_STRIDE, 2**30])
@pytest.mark.parametrize("place", PLACES)
def test_a_row_past_element_2_to_the_31(place, row_stride):
    tokens = 2**31 // row_stride + 2

    def store(tensor):
        return far_apart(tensor, 0, row_stride) if tensor.shape == (tokens, 24) else tensor

    workload = QkvWorkload(training=True, tokens=tokens, width=24, features=(16, 16))
    assert_fused_matches_plain(workload, runner_at(place), store)


@pytest.mark.quick
@pytest.mark.parametrize(
    "empty",
    [{"tokens": 0}, {"width": 0}, {"features": (0, 32, 32)}, {"features": (0, 0, 32)}, {"features": (0, 0)}],
    ids=str,
)
def test_empty_shards(empty):
    workload = replace(QKV, dtype="float32", **empty)
    inputs = workload.inputs(torch.device("cpu"))
    grads = [torch.randn_like(result) for result in workload.plain(*inputs)]
    results = workload.fused(runner_at("cpu"), inputs, grads)
    torch.testing.assert_close(results, plain_results(workload, inputs, grads), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("place", PLACES)
def test_sums_are_kept_in_fp32(place):
    runner = NthCandidate(WIDE[place], 0) if place in WIDE else runner_at(place)
    ones = random_tensor(place, BF16, 1025, 8).fill_(1)
    terms = torch.zeros_like(ones)
    terms[0], terms[1], terms[1024] = 256, 1, 1  # in bf16, 256 + 1 is 256
    sums = [
        *launch_qkv(runner, terms.T, [ones.T], [None]),
        launch_backward_input(runner, [terms.T[:, :1000], terms.T[:, 1000:]], [ones[:1000], ones[1000:]]),
        *launch_backward_weight(runner, [terms, terms], ones),
    ]
    assert torch.stack(sums).unique().tolist() == [258]


class Grids(Runner):
    def __init__(self, target):
        self.target, self.programs = target, []

    def launch(self, kernel, programs, **arguments):
        self.programs.append(programs)


def grids(workload, target):
    runner = Grids(target)
    workload.fused(runner, workload.inputs(torch.device("meta")), [])
    return runner.programs


@pytest.mark.parametrize("target", [H100, MI300], ids=["H100", "MI300"])
def test_a_narrow_projection_of_one_token_fills_the_gpu(target):
    assert grids(SkinnyWorkload(tokens=1, width=4096, features=768), target)[0] >= target.multiprocessors


def test_a_wide_projection_of_one_token_is_one_launch():
    assert len(grids(SkinnyWorkload(tokens=1, width=4096, features=16384), H100)) == 1


@pytest.mark.parametrize("tokens", [1024, 16384])
def test_a_rank_of_llama_rotates_in_the_gemm_itself(tokens):
    workload = QkvWorkload(tokens=tokens, width=4096, features=(1024, 256, 256), rotated=2, head_size=128)
    assert len(grids(workload, H100)) == 1
