"""Shrunk programs that once failed, which the slice of seeds does not reach."""

import pytest

from .program import Input, Program
from .real import run_on_processes
from .simulated import simulate

TP = {"tp": 2}


def masked_by(mask):
    """Attention over a split sequence of dynamic length. `v3` is each query's distance from each key."""
    return Program(
        {"cp": 2},
        {"v0": Input((2, 1, "n", 2)), "v1": Input((2,), spec=(None,), weight=True)},
        [
            "v2 = v0 * v1",
            "v3 = torch.arange(v0.shape[2])[:, None] - torch.arange(v0.shape[2])",
            f"v4 = F.scaled_dot_product_attention(v2, v0, v0.sin(), {mask})",
        ],
        {"v4": None},
        lengths=({"n": 7},),
        roles={"context_parallel": ("cp",)},
    )


SIMULATED = {
    "mark on a view whose base was written to": Program(
        TP,
        {"v0": Input((3,), grad=True)},
        ["v1 = v0 * 2", "v2 = v1.view(3)", "v2.view(3).add_(1)", "mark(v2, 'tp')", "v3 = v2.sin()"],
        {"v3": None},
    ),
    "shards of no elements": Program(
        TP, {"v0": Input((3, 0), grad=True, spec=("tp", None))}, ["v1 = v0.t() * 2"], {"v1": (None, "tp")}
    ),
    "concatenation of empty tensors": Program(
        TP,
        {"v0": Input((1,))},
        ["v1 = v0[:0]", "mark(v1, 'tp')", "v2 = torch.cat([-v1[2:], v1[:2]])"],
        {"v2": None},
    ),
    "formula that comes to 1": Program(
        TP,
        {"v0": Input((1, "n"), "int64")},
        [
            "v1 = v0.chunk(3, 1)[-1]",
            "v2 = v1[..., None].expand(*v1.shape, 1)",
            "mark(v2, None, 'tp', None)",
            "v2.chunk(2, 0)[-1].mul_(2)",
        ],
        {"v1": None},
        lengths=({"n": 2},),
    ),
    "formula that fixes its length": Program(
        TP,
        {"v0": Input(("n",))},
        ["mark(v0, 'tp')", "v1 = v0.chunk(2)[-1].cumsum(0).int()"],
        {"v1": None},
        lengths=({"n": 2},),
    ),
    "attention on a gather of single columns": Program(
        {"tp": 4},
        {"v0": Input((2, 2, 4)), "v1": Input((2, 2, 4))},
        ["mark(v0, None, None, 'tp')", "v2 = F.scaled_dot_product_attention(v0, v1, v0.cos())"],
        {"v2": None},
    ),
    "padding of nothing on a transposed tensor": Program(
        TP,
        {"v0": Input((2, 2, "n"))},
        ["v1 = v0.diagonal(0, 1, 0)", "mark(v1, 'tp', None)"],
        {"v1": None},
        lengths=({"n": 4},),
    ),
    "slice of a concatenation of heads": Program(
        TP,
        {"v0": Input((2, 2, 2, 2), "float32")},
        ["v1 = torch.cat([v0, -v0], -1)", "v2 = v1[..., 1:].neg()"],
        {"v2": None},
    ),
    "scalars in a mask of a narrow type": masked_by("v3.byte() - torch.full((), 1) - v3.shape[0] // 4 < 3"),
    "dynamic fraction in a mask": masked_by("v3.double() * v3.shape[0] ** -0.5"),
    "dynamic number in a mask that cannot be a tensor": masked_by(
        "v3.add(v3.abs(), alpha=v3.shape[0]) % 3 == 0"
    ),
    "parts of a dynamic length with two slots on each rank": Program(
        {"tp": 2, "cp": 2},
        {"v0": Input((2, "n", 3)), "v1": Input((4, 3), grad=True, spec=("tp", None), weight=True)},
        ["v2 = F.linear(v0, v1).tanh() @ v1", "v3 = F.linear(v2, v1).tanh() @ v1"],
        {"v3": None},
        lengths=({"n": 7},),
        overlap="always",
        sequence_parallel=True,
        roles={"context_parallel": ("cp",)},
    ),
}
REAL = {
    "formula for a fixed size": Program(
        TP,
        {"v0": Input(("n", 1, 2), grad=True, spec=(None, None, "tp"))},
        ["v1 = v0.reshape(3, -1)"],
        {"v1": None},
        lengths=({"n": 6},),
    ),
    "size of a gradient": Program(
        TP,
        {"v0": Input((2, "n", "m"), grad=True, spec=("tp", None, None)), "v1": Input(("m", "m"))},
        ["mark(v1, 'tp', None)", "v2 = v0.nansum(0) @ v1", "v3 = v0.reshape(v0.shape[::-1])"],
        {"v2": None, "v3": None},
        lengths=({"n": 11, "m": 10},),
    ),
    "overwritten input without a gradient": Program(
        TP,
        {"v0": Input((1, 6)), "v1": Input((1, 6), grad=True)},
        ["v2 = v0.exp() * v1", "mark(v2, 'tp', None)", "v0.fill_(3)"],
        {"v2": ("tp", None)},
    ),
    "overwritten input": Program(
        TP,
        {"v0": Input((1, 6), grad=True), "v1": Input((1,), "int64", spec=("tp",))},
        ["v2 = F.cross_entropy(v0, v1 % 6, reduction='none')", "mark(v2, 'tp')", "v0.fill_(3)"],
        {"v2": None},
    ),
}


@pytest.mark.parametrize("name", SIMULATED)
def test_on_simulated_ranks(name):
    simulate(SIMULATED[name])


@pytest.mark.parametrize("name", REAL)
def test_on_real_ranks(name):
    run_on_processes(REAL[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", REAL)
def test_with_inductor(name):
    run_on_processes(REAL[name], "inductor")
