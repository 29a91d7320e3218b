"""The projection and MLP ops: schemas, fakes, guards and domains. Also their workloads' baselines."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tpcompile_kernels import mlp, projection
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.precision import matmul_precision
from tpcompile_kernels.projection.workloads import QkvWorkload
from tpcompile_kernels.runtime import H100, MI300

from .support import (
    assert_adds_no_guard,
    assert_equals_reference_and_repeats,
    assert_passes_opcheck,
    assert_refuses_wrong_shapes,
    meta,
    plain_results,
)


def samples():
    x, first, second = torch.randn(9, 24), torch.randn(24, 32).T / 5, torch.randn(24, 32).T / 5
    small, bias, w_down = torch.randn(16, 24) / 5, torch.randn(32), torch.randn(24, 32) / 5
    gate, up, narrow = torch.randn(9, 32), torch.randn(9, 32), torch.randn(9, 16)
    cos, sin = torch.randn(3, 8), torch.randn(3, 8)
    return {
        "qkv_forward": (x, [first, small], [bias, None], cos, sin, 1, 16, False),
        "qkv_forward plain": (x, [first], [None], None, None, 0, 0, False),
        "skinny_forward": (x, first, bias),
        "projection_backward_input": ([gate, narrow, up], [first, small, second]),
        "projection_backward_weight": ([gate, narrow, up], x),
        "mlp_forward": (x, first, second, None, bias, "silu", True),
        "mlp_forward ungated": (x, first, None, bias, None, "gelu", True),
        "mlp_backward": (x, w_down, gate, up, "gelu_tanh"),
        "mlp_backward ungated": (x, w_down, gate, None, "silu"),
    }


CASES = list(samples())


def op(case, suffix=""):
    return getattr(mlp if case.startswith("mlp") else projection, case.split()[0] + suffix)


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.extended] * (" " in c)) for c in CASES])
def test_opcheck(case):
    assert_passes_opcheck(op(case), samples()[case])


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES)
def test_op_equals_its_reference_and_repeats_its_bits(case):
    assert_equals_reference_and_repeats(op(case), op(case, "_reference"), samples()[case])


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES)
def test_fake_adds_no_guard_on_the_tokens(case):
    assert_adds_no_guard(op(case), samples()[case])


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_of_the_wrong_shape_is_refused(case):
    assert_refuses_wrong_shapes(op(case), samples()[case], case.split()[0])


X, W, COS = meta(3, 4), meta(64, 4), meta(3, 32)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((X, [W] * 3, COS, 2, 32), None),
        ((meta(2**23, 4), [W]), None),
        ((X, []), "there are 0 weights, not 1 to 3"),
        ((X, [W] * 4), "there are 4 weights, not 1 to 3"),
        ((meta(2, 3, 4), [W]), "x has 3 dimensions, not 2"),
        ((X, [W, W.half()]), "weights[1] is torch.float16 but x is torch.float32"),
        ((X, [W, meta(5, 6)]), "weights[1] has shape [5, 6], not [5, 4]"),
        ((X, [meta(2**23, 4)]), "weights[0] has more than 4194304 features"),
        ((X, [W], COS, 2, 32), "2 of 1 projections cannot be rotated"),
        ((X, [W], None, 1, 32), "rotating needs cos and sin"),
        ((X, [W], COS, 1, 8), "head size 8 is not an even number from 16 to 256"),
        ((X, [W], COS, 1, 48), "weights[0] has 64 features, which are not whole heads of 48"),
        ((X, [W], COS, 1, 16), "cos has 32 columns, not an even number from 2 to 16"),
        ((X, [W], COS[:0], 1, 32), "cos has no rows"),
        ((X, [W], COS.half(), 1, 32), "cos is torch.float16 on meta, not fp32 or x's dtype on meta"),
    ],
)
def test_qkv_domain(arguments, reason):
    assert projection.qkv_declines(*arguments) == reason


def test_skinny_needs_to_know_that_the_tokens_are_few():
    assert projection.skinny_declines(meta(projection.MAX_SKINNY_TOKENS, 4), W) is None
    reasons = [projection.skinny_declines(meta(projection.MAX_SKINNY_TOKENS + 1, 4), W)]
    make_fx(lambda x, w: reasons.append(projection.skinny_declines(x, w)), tracing_mode="symbolic")(X, W)
    assert reasons == ["x may have more than 16 tokens"] * 2


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("gfx942:sramecc+:xnack-", None),
        ("gfx1100", "the kernels have tiles for AMD's gfx942, and not for gfx1100"),
    ],
)
def test_amd_domain(architecture, reason, monkeypatch):
    with FakeTensorMode():
        x = torch.empty(4, 4, device="cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture)
    )
    assert projection.projection_declines(x, [x]) == reason


def test_fp32_takes_one_tf32_product_only_if_pytorch_may():
    assert [matmul_precision(torch.float32, target) for target in (H100, MI300)] == ["tf32x3", "ieee"]
    torch.set_float32_matmul_precision("high")
    try:
        assert matmul_precision(torch.float32, H100) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_mlp_domain():
    assert mlp.mlp_declines(X, W, None) is None
    assert mlp.mlp_declines(X, W, W[1:]) == "w_up has shape [63, 4], not [64, 4]"
    assert mlp.mlp_backward_declines(X, W.T, meta(3, 64), None) is None
    assert mlp.mlp_backward_declines(X, W, meta(3, 64), None) == "w_down has shape [64, 4], not [4, 64]"


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (mlp.mlp_forward, (X, W, W, None, None, "relu", False), "'relu' is not one of silu, gelu, gelu_tanh"),
        (mlp.mlp_forward, (X, W, None, None, meta(64), "silu", False), "b_up is given without w_up"),
        (projection.qkv_forward, (X, [W, W], [None], None, None, 0, 0, False), "1 biases for 2 weights"),
        (projection.qkv_forward, (X, [W], [None], COS, None, 1, 32, False), "must be given together"),
        (projection.projection_backward_input, ([meta(3, 64)], [W, W]), "1 grads for 2 weights"),
    ],
)
def test_arguments_that_do_not_belong_together(function, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(*arguments)


SIZES = {"dtype": "float32", "training": True, "tokens": 5, "width": 8, "bias": True}
WORKLOADS = [
    QkvWorkload(features=(32, 16, 16), rotated=2, head_size=16, **SIZES),
    MlpWorkload(hidden=12, **SIZES),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_a_workload_counts_its_flops_and_its_peers_compute_the_same(workload):
    inputs = workload.inputs(torch.device("cpu"))
    grads = [torch.randn_like(result) for result in workload.plain(*inputs)]
    with FlopCounterMode(display=False) as counter:
        expected = plain_results(workload, inputs, grads)
    assert counter.get_total_flops() == workload.flops
    (baseline,) = workload.baselines().values()
    with torch.compiler.set_stance("force_eager"):
        results = baseline(*inputs)
    gradients = torch.autograd.grad(results, [tensor for tensor in inputs if tensor.requires_grad], grads)
    torch.testing.assert_close([*results, *gradients], expected)
