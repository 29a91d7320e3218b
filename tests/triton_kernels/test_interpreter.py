"""The repairs that let the interpreter stand in for a GPU."""

import pytest
import torch
import triton
import triton.language as tl

from tpcompile_kernels.runtime import H100, Interpreter
from tpcompile_kernels.runtime.offline import OfflineCompiler

pytestmark = pytest.mark.quick


@triton.jit
def multiply(left, right, product, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(product + offsets, tl.load(left + offsets) * tl.load(right + offsets))


@triton.jit
def running_total(values, totals, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(totals + offsets, tl.associative_scan(tl.load(values + offsets), 0, add))


@triton.jit
def add(left, right):
    return left + right


def multiplied(left, right, runner):
    product = torch.empty(left.shape, dtype=torch.bfloat16)
    runner.launch(multiply, 1, left=left, right=right, product=product, SIZE=len(left))
    return product


def test_bf16_arithmetic_is_pytorchs():
    left, right = torch.randn(2, 1024).bfloat16()
    assert torch.equal(multiplied(left, right, Interpreter()), left * right)


def test_casts_to_bf16_round_to_even():
    values = torch.tensor(
        [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, -torch.inf, torch.nan, 1e-40, 0]
    )
    rounded = multiplied(values, torch.ones(8), Interpreter())
    torch.testing.assert_close(rounded, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_bf16_scan_is_refused_and_the_language_is_restored():
    ones = torch.ones(16, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="convert them to fp32"):
        Interpreter().launch(running_total, 1, values=ones, totals=ones.clone(), SIZE=16)
    compiler = OfflineCompiler(H100)
    multiplied(ones, ones, compiler)
    assert compiler.binaries[0].count("STG") == 1
