"""A fused kernel means what the ops that it replaces meant, on any input."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.nn import functional as F

from tests.compiler.fusion.support import kernels
from tests.kernels.support import far_apart
from tests.support.checks import assert_close, compiled, last_report, planned
from tests.support.pool import extended, on_ranks

from .support import run_marked

IN_KERNELS = {"kernels": "triton", "transport": "peer"}


def scatters_in_a_kernel():
    return any("reduce_scatter" in name for name in kernels())


@pytest.mark.parametrize("width", [2, 32])
@pytest.mark.parametrize("spec", [("tp", None), (None, "tp")], ids=str)
@on_ranks(2)
def test_a_product_is_scattered_as_a_sum(spec, width):
    def product(m, x, w):
        return m(m(x, None, "tp") @ m(w, "tp", None), *spec)

    got = run_marked(product, torch.ones(4, 8), torch.ones(8, width), **IN_KERNELS)
    assert got.tolist() == [[8] * width] * 4
    assert planned()["forward", "reduce_scatter"] == 1
    assert scatters_in_a_kernel() == (width == 32), last_report()  # narrow rows are left to the transport


@pytest.mark.parametrize("dim", [0, extended(1)])
@pytest.mark.parametrize("reduction, want", [("sum", 8), ("avg", 4), extended("max", 4)])
@on_ranks(2)
def test_a_models_own_scatter_keeps_its_reduction(reduction, want, dim):
    def product(x, w):
        return functional.reduce_scatter_tensor(x @ w, reduction, dim, dist.group.WORLD) + 0

    got = compiled(product, **IN_KERNELS)(torch.ones(4, 4), torch.ones(4, 32))
    assert got.tolist() == ([[want] * 16] * 4 if dim else [[want] * 32] * 2)
    assert scatters_in_a_kernel() == (reduction == "sum"), last_report()


@pytest.mark.parametrize("gradient", ["expanded", "strided"])
def test_1025_tokens_take_a_gradient_with_any_strides(gradient):
    def block(x, gain, gate, up, weights):
        h = F.rms_norm(x, (16,), gain)
        y = F.silu(h @ gate) * (h @ up)
        return y.sum() if gradient == "expanded" else (torch.stack([y, 2 * y], -1) * weights).sum()

    shapes = (1025, 16), (16,), (16, 16), (16, 16)
    inputs, weights = [torch.randn(shape, requires_grad=True) for shape in shapes], torch.randn(1025, 16, 2)
    got = torch.autograd.grad(compiled(block, kernels="triton")(*inputs, weights), inputs)
    assert {"norm_backward", "swiglu_backward_input"} <= set(kernels()), kernels()
    for mine, right in zip(got, torch.autograd.grad(block(*inputs, weights), inputs), strict=True):
        assert_close(mine, right)


def test_a_row_may_start_past_element_2_to_the_31():
    def norm(x, gain):
        return F.rms_norm(x, (16,), gain, eps=1e-6)

    x = torch.tensor([[2.0], [4], [-8]], dtype=torch.bfloat16).repeat(1, 16)
    got = compiled(norm, kernels="triton")(far_apart(x, 0, 2**30), x[0].clone())
    assert got.tolist() == [[2] * 16, [2] * 16, [-2] * 16]
    assert "norm_forward" in kernels()
