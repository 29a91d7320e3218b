"""A slice of the random programs, and proof that the tester sees faults."""

import json
from unittest import mock

import pytest
import torch

from tests.support.pool import extended
from tpcompile import shards
from tpcompile.compiler.lowering import localize
from tpcompile.rules import attention, local
from tpcompile.runtime import exchange

from . import direct
from .__main__ import main
from .generate import generate
from .layers import generate_with_roles
from .outcome import MISTRACED, outcome_of, reproducer
from .program import Input, Program, axes_in
from .real import run_on_processes
from .reference import Reference
from .simulated import simulate
from .steps import KINDS

SLICE = 50


@pytest.mark.parametrize(
    ("first", "count"),
    # Later seeds use `one_hot`, which torch 2.11 cannot run in the tester's own tracer.
    [pytest.param(0, 10, marks=pytest.mark.quick), (10, SLICE - 10), extended(SLICE, 5 * SLICE)],
)
def test_on_simulated_ranks(first, count):
    assert main(["--seed", str(first), "--count", str(count)]) == 0


@pytest.mark.parametrize(
    ("seed", "ranks", "codegen"),
    [
        *((seed, 2, "eager") for seed in range(3)),
        *(extended(seed, 4, "eager") for seed in range(3, 9)),
        *(extended(seed, 2, "inductor") for seed in range(9, 11)),
    ],
)
def test_on_real_ranks(seed, ranks, codegen):
    run_on_processes(generate(seed, ranks)[0], codegen)


def test_with_roles_on_simulated_ranks(monkeypatch):
    monkeypatch.setattr(attention, "spans_of", blockwise := mock.Mock(wraps=shards.spans_of))
    programs = [generate_with_roles(seed)[0] for seed in range(234, 241)]
    causes = [each.cause for program in programs for each in simulate(program).collectives]
    assert blockwise.called
    assert any("again" in cause for cause in causes)
    assert any(program.checkpoints for program in programs)
    roles = {role for program in programs for role in program.roles}
    assert roles == {"data_parallel", "fully_shard", "context_parallel"}


@pytest.mark.extended
def test_more_roles_on_simulated_ranks():
    assert main(["--roles", "--seed", "200", "--count", str(SLICE)]) == 0


@pytest.mark.parametrize(("seed", "ranks"), [(1006, 2), *(extended(seed, 4) for seed in range(2))])
def test_with_roles_on_real_ranks(seed, ranks):
    run_on_processes(generate_with_roles(seed, ranks)[0])


def test_the_slice_is_varied():
    programs, kinds = zip(*map(generate, range(SLICE)), strict=True)
    assert set().union(*kinds) == set(KINDS)
    assert {len(program.mesh) for program in programs} == {1, 2, 3}
    shares = [
        {program.shard(full, x.spec, place).numel() for place in program.places}
        for program in programs
        for x, full in zip(program.inputs.values(), program.values(program.lengths[0]), strict=True)
        if axes_in(x.spec or ())
    ]
    assert any(0 in sizes for sizes in shares)
    assert any(len(sizes - {0}) > 1 for sizes in shares)


@pytest.mark.parametrize("draw", [generate, generate_with_roles])
def test_a_seed_gives_one_program_whose_source_is_its_repr(draw):
    program, _ = draw(7)
    assert eval(repr(program)) == draw(7)[0] != draw(8)[0]


WITH_A_MAXIMUM = Program(
    mesh={"dp": 2, "tp": 3},
    inputs={"v0": Input((6, 4), grad=True, spec=("dp", "tp")), "v1": Input((4, 3), grad=True)},
    lines=[
        "v2 = v0 @ v1",
        "v3 = v0.abs()",
        "v4 = -v3",
        "v5 = v4.amax(1, True)",
        "v6 = v2 + v5",
        "v7 = v6.sin()",
    ],
    outputs={"v7": None},
)


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    assert outcome_of(WITH_A_MAXIMUM).verdict == "agreed"
    monkeypatch.setattr(local, "identity", lambda reduction, dtype: shards.identity("sum", dtype))
    outcome = outcome_of(WITH_A_MAXIMUM)
    assert outcome[:2] == ("failed", "AssertionError in reference.assert_matches")
    source, _, error = reproducer(WITH_A_MAXIMUM, outcome).partition("\n)\n")
    small = eval(source + ")")
    assert "and one process has" in error
    assert (list(small.mesh), len(small.inputs)) == (["tp"], 1)
    assert len(small.lines) in (1, 2)
    assert "amax" in small.lines[-1]
    assert outcome_of(small)[:2] == outcome[:2]
    monkeypatch.undo()
    assert outcome_of(small).verdict == "agreed"


def test_a_wrong_gradient_is_found(monkeypatch):
    program = Program(
        {"tp": 2}, {"v0": Input((4,), grad=True, spec=("tp",))}, ["v1 = v0.sin()"], {"v1": None}
    )

    def wrong_in_backward(call, *arguments):
        return local.run_local(call, *arguments) * (1 + 1e-9 * (call.op is torch.ops.aten.cos.default))

    monkeypatch.setattr(direct, "run_local", wrong_in_backward)
    assert "AssertionError: gradient v0 on {'tp': 1}" in outcome_of(program).detail


@pytest.mark.parametrize("apart", [False, True])
def test_a_rank_that_leaves_out_a_collective_is_found(monkeypatch, apart):
    def unless_last(x, step, rank):
        return x if rank.coordinate[step.axis] == 2 else (yield from exchange.run_step(x, step, rank))

    for module in (direct, localize):
        monkeypatch.setattr(module, "run_step", unless_last)
    inputs = {"v0": Input((3, 8), spec=("tp", None))}
    outcome = outcome_of(Program({"tp": 3}, inputs, ["v1 = v0.sum()"], {"v1": None}, apart=apart))
    assert outcome[:2] == ("failed", "Hang in lockstep.run_in_lockstep")
    assert "rank 2: finished" in outcome.detail


@pytest.mark.parametrize(
    ("verdict", "allowed"), [(MISTRACED, 2), ("unstable", 1), ("invalid", 0), ("fell back", 40)]
)
def test_a_run_fails_if_too_many_programs_prove_nothing(verdict, allowed, tmp_path, capsys):
    def status_with(count):
        verdicts = [verdict] * count + ["agreed"] * (200 - count)
        rows = ({"seed": seed, "seconds": 0, "verdict": x, "cause": ""} for seed, x in enumerate(verdicts))
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return main(["--count", "200", "--log", str(log)])

    assert (status_with(allowed), status_with(allowed + 1)) == (0, 1)
    assert f"{allowed + 1} {verdict}, and the limit is {allowed}" in capsys.readouterr().out


def test_a_fault_cannot_hide_behind_pytorchs(monkeypatch, capsys):
    monkeypatch.setattr(Reference, "assert_matches", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(Reference, "survives_tracing", lambda self: False)
    assert main(["--count", "3"]) == 1
    assert f"3 {MISTRACED}, and the limit is 1" in capsys.readouterr().out


def test_a_run_resumes_from_its_log(tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"seed": 0, "seconds": 0, "verdict": "failed", "cause": ""}) + "\n")
    assert main(["--count", "2", "--log", str(log)]) == 1
    assert "1 failed, 1 " in capsys.readouterr().out
    assert [json.loads(line)["seed"] for line in log.read_text().splitlines()] == [0, 1]
