"""The norm kernels against fp64, and their ops."""

import pytest
import torch
from torch.nn import functional

from tpcompile_kernels import norm
from tpcompile_kernels.norm.backward import launch_backward
from tpcompile_kernels.norm.forward import launch_forward
from tpcompile_kernels.norm.workloads import NormWorkload

from .support import (
    DTYPES,
    PLACES,
    STORAGES,
    TARGETS,
    NthCandidate,
    assert_adds_no_guard,
    assert_as_accurate,
    assert_fused_matches_plain,
    assert_passes_opcheck,
    assert_refuses_wrong_shapes,
    assert_same_bits,
    far_apart,
    in_fp64,
    meta,
    random_tensor,
    runner_at,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EPS = 1e-3


def operands(place, dtype, tokens, width):
    """x, the residual, the weight, the bias, and gradients for the normed rows and the sum."""
    shapes = [(tokens, width)] * 2 + [(width,)] * 2 + [(tokens, width)] * 2
    return [random_tensor(place, dtype, *shape) for shape in shapes]


def fused(runner, x, residual, weight, bias, grad_normed, grad_summed, centered, offset=0.0):
    normed, summed, mean, rstd = launch_forward(
        runner, x, residual, weight, bias, EPS, centered, offset, grad_normed.dtype
    )
    saved = x if residual is None else summed
    grad, *totals = launch_backward(
        runner, grad_normed, grad_summed, saved, weight, mean, rstd, centered, offset, bias is not None
    )
    pairs = zip(totals, (weight, bias), strict=True)
    return [normed, grad, *(total.to(like.dtype) for total, like in pairs if like is not None)]


def pytorch(summed, weight, bias, grad_normed, grad_summed, centered, offset):
    leaves = [
        None if tensor is None else tensor.clone().requires_grad_() for tensor in (summed, weight, bias)
    ]
    summed, weight, bias = leaves
    scale = None if weight is None else (weight + offset).to(summed.dtype)
    if centered:
        normed = functional.layer_norm(summed, summed.shape[1:], scale, None, EPS)
    else:
        normed = functional.rms_norm(summed, summed.shape[1:], scale, EPS)
    normed = (normed if bias is None else normed + bias).to(grad_normed.dtype)
    grad, *others = torch.autograd.grad(normed, [leaf for leaf in leaves if leaf is not None], grad_normed)
    return [normed.detach(), grad if grad_summed is None else grad + grad_summed, *others]


def check(runner, x, residual, *others, centered, offset=0.0):
    tensors = (x if residual is None else x + residual, *others)
    assert_as_accurate(
        fused(runner, x, residual, *others, centered, offset),
        pytorch(*tensors, centered, offset),
        pytorch(*in_fp64(*tensors), centered, offset),
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.quick
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", [place for place in PLACES if place in ("cpu", "cuda")])
def test_accuracy(place, dtype, centered):
    check(runner_at(place), *operands(place, dtype, 70, 1025), centered=centered)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("tokens", "width"), [(1, 4096), (133, 72), (5, 5120), (3, 16384)])
@pytest.mark.parametrize("target", ["sm90", "sm80"])
def test_every_tile(target, tokens, width, rank):
    check(NthCandidate(TARGETS[target], rank), *operands("cpu", BF16, tokens, width), centered=rank == 0)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("absent", [(1, 5), (2,), (3,), (1, 2, 3, 5)])
def test_optional_operands_and_an_offset(absent, centered):
    tensors = [None if index in absent else t for index, t in enumerate(operands("cpu", BF16, 9, 40))]
    check(runner_at("cpu"), *tensors, centered=centered, offset=1.0)


@pytest.mark.parametrize(("first", "second"), [(BF16, BF16), (BF16, FP32), (FP32, FP16), (BF16, FP16)])
def test_the_norm_is_of_the_rounded_sum(first, second):
    x, residual, weight = torch.randn(9, 40).to(first), torch.randn(9, 40).to(second), torch.randn(40).half()
    normed, summed, *statistics = norm.norm_forward(x, residual, weight, None, EPS, True, 0.0, FP32)
    torch.testing.assert_close(summed, x + residual, rtol=0, atol=0)
    alone, _, *its_statistics = norm.norm_forward(summed, None, weight, None, EPS, True, 0.0, FP32)
    assert_same_bits([normed, *statistics], [alone, *its_statistics])


def test_dtypes_as_under_autocast():
    x, residual, weight, bias, grad_normed, grad_summed = operands("cpu", FP32, 40, 96)
    tensors = x.bfloat16(), residual, weight, bias, grad_normed.bfloat16(), grad_summed
    check(runner_at("cpu"), *tensors, centered=False)


def test_a_large_mean_does_not_cancel_the_variance():
    x = (4096 + torch.tensor([-1.0, 1.0])).repeat(3, 24)
    normed, _, mean, rstd = norm.norm_forward(x, None, None, None, 0.0, True, 0.0, FP32)
    assert_same_bits([normed, mean, rstd], [x - 4096, torch.full([3], 4096.0), torch.ones(3)])


def test_parameter_gradients_are_summed_in_fp32():
    ones = torch.ones(1025, 64, dtype=BF16)
    statistics = torch.empty(0), torch.ones(1025)
    _, *totals = launch_backward(runner_at("sm90"), ones, None, ones, ones[0], *statistics, False, 0.0, True)
    assert_same_bits(totals, [torch.full([64], 1025.0)] * 2)


@pytest.mark.parametrize("storage", STORAGES)
def test_strides_do_not_change_the_bits(storage):
    tensors = operands("cpu", BF16, 9, 40)
    stored = [STORAGES[storage](t) if t.ndim == 2 else t.repeat_interleave(2)[::2] for t in tensors]
    dense = [tensor.contiguous() for tensor in stored]
    assert_same_bits(fused(runner_at("cpu"), *stored, True), fused(runner_at("cpu"), *dense, True))


def test_rows_past_element_2_to_the_31():
    x, _, weight, bias, grad, _ = operands("cpu", BF16, 3, 40)
    far = far_apart(x, 0, 2**30)
    assert_same_bits(*(fused(runner_at("cpu"), t, None, weight, bias, grad, t, True) for t in (far, x)))


def sample(name, tokens=9, width=40, centered=True):
    x, residual, weight, bias, grad_normed, grad_summed = operands("cpu", FP32, tokens, width)
    forward = (x.bfloat16(), residual, weight, bias, EPS, centered, 1.0, FP32)
    _, summed, mean, rstd = norm.norm_forward_reference(*forward)
    backward = (grad_normed, grad_summed, summed, weight, mean, rstd, centered, 1.0, True)
    return forward if name == "norm_forward" else backward


each_op = pytest.mark.parametrize("name", ["norm_forward", "norm_backward"])


@each_op
@pytest.mark.quick
@pytest.mark.parametrize("problem", [(9, 40, True), (9, 1, False), (0, 40, True), (9, 0, True)])
def test_op_equals_its_reference(name, problem):
    arguments = sample(name, *problem)
    expected = getattr(norm, f"{name}_reference")(*arguments)
    torch.testing.assert_close(getattr(norm, name)(*arguments), expected, equal_nan=True)


@each_op
def test_registration(name):
    op, arguments = getattr(norm, name), sample(name)
    assert_passes_opcheck(op, arguments)
    assert_adds_no_guard(op, arguments)
    assert_refuses_wrong_shapes(op, arguments, name)


def test_domain():
    x = meta(3, 16385)
    rows = x[:, 1:]
    assert norm.norm_declines(rows, rows.half(), rows[0].bfloat16(), rows[0]) is None
    assert norm.norm_declines(x, None, None, None) == "x has more than 16384 features"
    assert norm.norm_declines(rows, rows[0], None, None) == "residual has 1 dimensions, not 2"
    assert "float64" in norm.norm_declines(rows, None, rows[0].double(), None)
    assert "on cpu" in norm.norm_declines(rows, None, None, torch.zeros(16384))
    with pytest.raises(ValueError, match="float64"):
        norm.norm_forward(*sample("norm_forward")[:-1], torch.float64)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("centered", "residual"), [(False, True), (True, False), (True, True)])
def test_workload(centered, residual, training):
    workload = NormWorkload(training=training, tokens=5, width=48, centered=centered, residual=residual)
    assert_fused_matches_plain(workload, runner_at("cpu"))
