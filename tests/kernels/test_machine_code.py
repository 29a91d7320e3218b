"""Compiles what the launchers would launch on a GPU, and holds the machine code to budgets."""

import re
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from bench.kernels import offline
from bench.kernels.budgets import ARCHITECTURES, Bound, faults
from tests.support import ROOT
from tests.support.pool import extended
from tpcompile_kernels.runtime import H100
from tpcompile_kernels.runtime.offline import Launch
from tpcompile_kernels.tuning.cache import PACKAGE
from tpcompile_kernels.tuning.choices import precompile

from .tuning_support import Tripling, triple


def all_kernels():
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    return set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))


def kernels_within_budget(uses, architecture, every_binary):
    findings = offline.inspect(uses, architecture, every_binary)
    assert not any(finding.faults for finding in findings), offline.render(findings)
    return {finding.kernel for finding in findings}


@pytest.mark.parametrize(
    ("architecture", "every_binary"), [("sm_90", False), *(extended(name, True) for name in ARCHITECTURES)]
)
def test_every_kernel_is_within_budget(architecture, every_binary):
    assert kernels_within_budget(offline.all_uses(), architecture, every_binary) == all_kernels()


@pytest.mark.extended
@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_every_kernels_arguments_reach_the_driver(capability):
    command = [
        sys.executable,
        "-m",
        "tests.stub_gpu",
        sys.executable,
        "-m",
        "tests.gpu_path.launches",
        capability,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == all_kernels()


@pytest.mark.quick
def test_a_few_kernels_are_within_budget():
    firsts = {use.name: use for use in reversed(offline.all_uses())}
    compiled = kernels_within_budget([firsts["qkv"], firsts["decode"]], "sm_90", every_binary=False)
    assert compiled >= {"projection_kernel", "attention_decode_kernel"}


def test_each_candidate_is_compiled_once():
    workloads = [Tripling(training=True), Tripling(tokens=1001, sizes=(64, 24))]
    findings = offline.inspect([*map(offline.Use.of, workloads)], "sm_90")
    assert [finding.tile["size"] for finding in findings] == [16, 32, 64, 24]
    assert findings[-1].faults[0].startswith("does not compile") and "power of 2" in findings[-1].faults[0]
    assert offline.render(findings).endswith("3 of 4 within budget")
    assert precompile(workloads, H100, threads=2) == 3


@pytest.mark.quick
def test_a_launch_would_find_the_binary_that_was_compiled_offline(monkeypatch):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
    kernel, values = triton.jit(triple.fn), torch.ones(64)
    arguments = {"values": values[1:], "results": values, "count": 48, "SIZE": 64, "num_warps": 2}
    on_meta = {"values": values.to("meta")[1:], "results": values.to("meta")}
    compiled = Launch(H100, kernel, 1, arguments | on_meta).compile()
    assert compiled.hash == kernel.warmup(grid=(1,), **arguments).hash


@triton.jit
def careless_product(matrix, stride, SIZE: tl.constexpr):
    addresses = matrix + (tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]) * stride
    tl.store(addresses, tl.dot(tl.load(addresses), tl.load(addresses + 1)))


@dataclass(frozen=True, kw_only=True)
class Careless(Tripling):
    flops = 10**12

    def fused(self, runner, inputs, grads):
        runner.launch(careless_product, 1, matrix=inputs[0], stride=3, SIZE=64, num_warps=1, maxnreg=64)
        return inputs


def test_the_budgets_catch_a_careless_kernel():
    (finding,) = offline.inspect([offline.Use.of(Careless())], "sm_90")
    assert set(finding.faults) == {
        "spills",
        "no wide loads",
        "an older generation's tensor cores",
        "not the fastest loads",
        "loads are not pipelined",
        "no wide stores",
    }
    greedy = replace(finding.binary, warps=64, shared_memory=2**18, tensor_memory=640)
    assert {"too many registers", "too much shared memory", "too much tensor memory"} < set(
        faults(greedy, ARCHITECTURES["sm_100"], Bound.THIN)
    )
    assert "no tensor cores" in faults(finding.binary, ARCHITECTURES["gfx942"], Bound.THIN)
