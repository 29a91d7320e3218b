"""Compiles what the launchers would launch on a GPU, and holds the machine code to budgets.

Triton compiles a kernel that spills, or that exceeds shared memory, without complaint.
"""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tpcompile_kernels.attention import backward as attention_backward
from tpcompile_kernels.attention import forward as attention_forward
from tpcompile_kernels.mlp import activation, tiles
from tpcompile_kernels.mlp import backward as mlp_backward
from tpcompile_kernels.mlp import forward as mlp_forward
from tpcompile_kernels.runtime import A100, H100
from tpcompile_kernels.runtime.offline import OfflineCompiler

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SM80 = replace(A100, shared_memory=99 * 1024)  # the same tiles serve sm_86 and sm_89, which have less
REGISTER_FILE = 2**16


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_attention(target, dtype, head_size, causal=True, heads=16, kv_heads=4, length=4096):
    compiler = OfflineCompiler(target)
    q, k = (meta(dtype, 4, length, count, head_size).transpose(1, 2) for count in (heads, kv_heads))
    out, lse = attention_forward.launch_forward(compiler, q, k, k, 0.1, causal)
    attention_backward.launch_backward(compiler, out, q, k, k, out, lse, 0.1, causal)
    return compiler.binaries


def compile_swiglu(target, dtype, tokens=8192, features=7168, width=4096, bias=False, transposed=False):
    compiler = OfflineCompiler(target)
    x, b = meta(dtype, tokens, width), meta(dtype, features) if bias else None
    w = meta(dtype, width, features).T if transposed else meta(dtype, features, width)
    _, gate, up = mlp_forward.launch_forward(compiler, x, w, w, b, b, True)
    mlp_backward.launch_backward_input(compiler, gate, up, w, w)
    mlp_backward.launch_backward_weight(compiler, gate, up, x)
    return compiler.binaries


def faults(binary, target):
    hopper = target.is_hopper
    found = {
        "spills": binary.stack_bytes > 0 or binary.count("STL") > 0,
        "too many registers": binary.registers * binary.warps * 32 > REGISTER_FILE,
        "too much shared memory": binary.shared_memory > target.shared_memory,
        "no tensor cores": binary.count("HGMMA" if hopper else "HMMA") == 0,
        "Ampere's tensor-core instructions": hopper and binary.count("HMMA") > 0,
        "serialized products": binary.serializes_products,
        "no asynchronous wide loads": binary.count(*["UTMALDG"] if hopper else ["LDGSTS", "128"]) == 0,
        "no wide stores": binary.count(*["UTMASTG"] if hopper else ["STG", "128"]) == 0,
        "loads are not pipelined": hopper and binary.load_buffers < 2,
    }
    return [fault for fault, present in found.items() if present]


def assert_within_budget(binaries, target):
    assert len(binaries) >= 3
    assert [(binary.name, fault) for binary in binaries for fault in faults(binary, target)] == []


def case(target, dtype, *, quick=False, **problem):
    words = [f"sm{target.capability}", str(dtype)[6:], *(f"{key}={value}" for key, value in problem.items())]
    return pytest.param(target, dtype, problem, id="-".join(words), marks=[pytest.mark.quick] * quick)


@pytest.mark.parametrize(
    ("target", "dtype", "problem"),
    [
        case(H100, BF16, head_size=128, quick=True),
        case(H100, BF16, head_size=128, causal=False, heads=4, kv_heads=1),
        case(H100, FP16, head_size=16, causal=False, length=1),
        case(H100, FP16, head_size=64, kv_heads=16, length=1025),
        case(H100, BF16, head_size=256),
        case(H100, FP32, head_size=64),
        case(H100, FP32, head_size=128),
        case(SM80, BF16, head_size=128),
        case(SM80, FP32, head_size=64, causal=False),
    ],
)
def test_attention(target, dtype, problem):
    assert_within_budget(compile_attention(target, dtype, **problem), target)


@pytest.mark.parametrize(
    ("target", "dtype", "problem"),
    [
        case(H100, BF16, quick=True),
        case(H100, FP16, bias=True, transposed=True),
        case(H100, FP32),
        case(SM80, BF16),
        case(SM80, FP32),
    ],
)
def test_swiglu(target, dtype, problem):
    assert_within_budget(compile_swiglu(target, dtype, **problem), target)


@pytest.mark.parametrize("rank", [1, -1])
def test_swiglu_on_smaller_tiles(rank, monkeypatch):
    candidates = tiles.candidate_tiles
    monkeypatch.setattr(tiles, "candidate_tiles", lambda *problem: [candidates(*problem)[rank]])
    assert_within_budget(compile_swiglu(H100, BF16), H100)


def test_fp32_takes_one_tf32_product_only_if_pytorch_may():
    exact = compile_swiglu(H100, FP32)
    torch.set_float32_matmul_precision("high")
    try:
        fast = compile_swiglu(H100, FP32)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_within_budget(fast, H100)
    assert [binary.count("HGMMA") for binary in exact] == [3 * binary.count("HGMMA") for binary in fast]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_activation_gradient_moves_16_bytes_at_a_time(dtype):
    compiler = OfflineCompiler(H100)
    activation.launch_backward(compiler, *[meta(dtype, 2**20 + 1, 4097)] * 3)
    (binary,) = compiler.binaries
    assert binary.count("LDG", "128") >= 3 and binary.count("STG", "128") >= 2
    assert binary.stack_bytes == 0 and binary.registers <= 64


@triton.jit
def careless_product(left, right, product, stride, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.dot(tl.load(left + offsets * stride), tl.load(right + offsets * stride))
    tl.store(product + offsets * stride, total)


def test_the_budgets_catch_a_careless_kernel():
    compiler = OfflineCompiler(H100)
    matrix = meta(BF16, 64, 64)
    compiler.launch(
        careless_product,
        1,
        left=matrix,
        right=matrix,
        product=matrix,
        stride=3,
        SIZE=64,
        num_warps=1,
        maxnreg=64,
    )
    assert set(faults(compiler.binaries[0], replace(H100, shared_memory=1024))) == {
        "spills",
        "too much shared memory",
        "no tensor cores",
        "Ampere's tensor-core instructions",
        "no asynchronous wide loads",
        "no wide stores",
        "loads are not pipelined",
    }
