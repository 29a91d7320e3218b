"""Which kernels the fusion pass chooses, and that the fused graph has the same values."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bench.families import batch_for, hugging_face

from .checks import assert_close, check_model, compiled, last_report, planned, train_step
from .models import PLAN, Tower
from .pool import on_ranks

ATTENTION = {"attention_forward", "attention_backward"}
SWIGLU = {"swiglu_forward", "swiglu_backward", "swiglu_backward_input", "swiglu_backward_weight"}


def kernels():
    return {kernel.name for kernel in last_report().kernels}


def heavy_ops_left_to_torch(step):
    with torch.profiler.profile() as profile:
        step()
    names = (event.name for event in profile.events())
    return Counter(name for name in names if name in ("aten::mm", "aten::addmm") or "dot_product" in name)


@pytest.mark.parametrize(
    "codegen, sequence_parallel", [pytest.param("eager", True, marks=pytest.mark.quick), ("inductor", False)]
)
@on_ranks(2)
def test_a_sharded_block_runs_on_the_kernels(codegen, sequence_parallel):
    reference = Tower(depth=1, bias=True, hidden=75)
    inputs, options = reference.inputs(), {"kernels": "triton", "codegen": codegen}
    run = check_model(reference, inputs, PLAN, options, sequence_parallel=sequence_parallel)
    assert kernels() == ATTENTION | SWIGLU
    # Five of the seven projections remain, with two products each in backward.
    assert heavy_ops_left_to_torch(lambda: train_step(run, inputs)) == {"aten::addmm": 5, "aten::mm": 10}
    assert not last_report().declined


@on_ranks(2)
def test_hugging_face_llama_runs_on_the_kernels():
    batch = batch_for("llama")
    check_model(hugging_face("llama"), batch, options={"kernels": "triton"}, example_inputs=batch)
    assert kernels() >= SWIGLU
    assert kernels() >= ATTENTION or any("mask" in note.reason for note in last_report().declined)


@pytest.mark.extended
@on_ranks(4)
def test_ranks_without_heads_skip_the_kernel():
    reference = Tower(heads=2, kv_heads=1, depth=1, hidden=3)
    check_model(reference, reference.inputs(), PLAN, {"kernels": "triton"})
    assert planned()


def check(function, *shapes, dynamic=None):
    """On one process, where fusion also applies."""
    torch.compiler.reset()
    ours = [torch.randn(shape, requires_grad=True) for shape in shapes]
    theirs = copy.deepcopy(ours)
    got, want = compiled(function, dynamic=dynamic, kernels="triton")(*ours), function(*theirs)
    assert_close(got, want)
    for output in (got, want):
        output.sin().sum().backward()
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a.grad, b.grad, "gradient", tolerance=1e-4)


@pytest.mark.parametrize("settings", [{}, {"scale": 0.7}, {"is_causal": True}], ids=str)
def test_attention_reads_its_settings_from_the_graph(settings):
    attend = lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True, **settings)  # noqa: E731
    check(attend, (2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16))
    assert kernels() == ATTENTION


@pytest.mark.parametrize(
    "head_size, mask, reason", [(8, None, "head size 8"), (16, torch.eye(5) == 0, "mask")]
)
def test_attention_declines_with_a_reason(head_size, mask, reason):
    check(lambda x: F.scaled_dot_product_attention(x, x, x, mask), (1, 2, 5, head_size))
    assert not kernels()
    assert reason in last_report().declined[0].reason


def swiglu(x, gate, up):
    return F.linear(x, up / 4) * F.silu(F.linear(x, gate / 4))


def gate_is_used_again(x, gate, up):
    g = F.linear(x, gate / 4)
    return g.sum() + F.silu(g) * F.linear(x, up / 4) + g


SWIGLUS = {
    "operands swapped": swiglu,
    "weights stored inputs first": lambda x, gate, up: F.silu(x @ gate) * (x @ up) / 16,
    "gate used again": gate_is_used_again,
    "checkpointed": lambda *inputs: checkpoint(swiglu, *inputs, use_reentrant=False),
}


@pytest.mark.parametrize("name", SWIGLUS)
def test_swiglu_forms(name):
    check(SWIGLUS[name], (2, 3, 16), (16, 16), (16, 16), dynamic=name == "operands swapped")
    assert kernels() >= {"swiglu_forward", "swiglu_backward"}


def test_swiglu_of_two_different_inputs_is_declined():
    check(lambda x, y, gate, up: F.silu(x @ gate) * (y @ up) / 16, (3, 16), (3, 16), (16, 16), (16, 16))
    assert not kernels()
    assert "different inputs" in last_report().declined[0].reason


@pytest.mark.parametrize(
    "option, expected", [("auto", set()), ("torch", set()), ("triton", {"swiglu_forward"})]
)
def test_the_kernels_option_on_a_cpu(option, expected):
    torch.compiler.reset()
    x, gate, up = torch.randn(3, 16), nn.Linear(16, 8), nn.Linear(16, 8)
    with torch.no_grad():
        got = compiled(lambda x: F.silu(gate(x)) * up(x), kernels=option)(x)
        assert_close(got, F.silu(gate(x)) * up(x))
    assert kernels() == expected
