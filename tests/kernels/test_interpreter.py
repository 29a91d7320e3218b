"""The repairs that let the interpreter stand in for a GPU."""

import pytest
import torch
import triton
import triton.language as tl

from tpcompile_kernels.runtime import H100, Interpreter
from tpcompile_kernels.runtime.offline import Collector

from . import arithmetic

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
    compiler = Collector(H100)
    multiplied(ones, ones, compiler)
    assert compiler.launches[0].binary().count("STG") == 1


@triton.jit
def copy_if_positive(flag, source, target, length):
    offsets = tl.arange(0, 8)
    mask = (tl.load(flag) > 0) & (offsets < length)
    tl.store(target + offsets, tl.load(source + offsets, mask=mask), mask=mask)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("flag", "copied"), [(2, 5), (-2, 0)])
def test_a_comparison_of_scalars_masks_a_block(dtype, flag, copied):
    target = torch.zeros(8)
    arguments = {"flag": torch.tensor([flag], dtype=dtype), "source": torch.ones(8), "target": target}
    Interpreter().launch(copy_if_positive, 1, **arguments, length=5)
    assert target.tolist() == [1] * copied + [0] * (8 - copied)


@triton.jit
def every_operator(integers, floats, whole, real, number):
    a, b = tl.load(integers + tl.arange(0, 8))[:, None], tl.load(integers + 8 + tl.arange(0, 8))[None, :]
    x, y = tl.load(floats + tl.arange(0, 8))[:, None], tl.load(floats + 8 + tl.arange(0, 8))[None, :]
    cells = tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    truths = ((a < b) & (x <= y)) | ((a > 0) & (x >= 0.1)) | (a // number == b % 3)
    tl.store(whole + cells, a * b - a // b + a % b + truths)
    tl.store(whole + 64 + cells, a.to(tl.int64) * b * number)
    tl.store(real + cells, (x * y - 0.1) / (y + 3) + a * 0.3 + a / b)


def test_direct_arithmetic_is_tritons(monkeypatch):
    """With products that overflow 32 bits, negative quotients and mixed types."""
    inputs = {"integers": torch.randint(-(2**20), 2**20, (16,)).int(), "floats": torch.randn(16)}

    def results():
        whole, real = torch.empty(128, dtype=torch.int64), torch.empty(64, dtype=torch.float64)
        Interpreter().launch(every_operator, 1, **inputs, whole=whole, real=real, number=-7)
        return whole.tolist(), real.tolist()

    tritons = results()
    arithmetic.speed_up(monkeypatch)
    assert results() == tritons
