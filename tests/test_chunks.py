"""Tokens cut into parts: the results stay the same, and each part's collective runs under compute."""

import pytest
import torch
from torch import nn

import tpcompile

from .checks import (
    assert_same_on_all_ranks,
    assert_trains_alike,
    check_function,
    check_model,
    compiled,
    last_report,
    observed,
    planned,
    sharded_copy,
    train_step,
)
from .models import PLAN, Tower
from .pool import on_ranks

ALWAYS = {"overlap": "always", "transport": "process_group"}


def parts_of(report=None):
    """The collectives that move one part, in order."""
    return [c for c in (report or last_report()).collectives if ", part " in c.cause]


def assert_runs_as_reported(step):
    report = last_report()
    assert_same_on_all_ranks([(c.phase, c.kind, c.cause) for c in report.collectives])
    kinds = [kind for _, kind in planned(report).elements()]
    assert sorted(observed(step).elements()) == sorted(kinds)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("batch, length", [(2, 10), (3, 7), (1, 12), (1, 7)])
@on_ranks(2)
def test_a_block_trains_alike_in_parts(batch, length, sequence_parallel):
    reference = Tower(depth=1, bias=True)
    inputs = reference.inputs(batch, length)
    run = check_model(reference, inputs, PLAN, ALWAYS, sequence_parallel=sequence_parallel)
    assert len(parts_of()) >= (16 if sequence_parallel else 8)
    assert_runs_as_reported(lambda: train_step(run, inputs))


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
@on_ranks(2)
def test_one_compile_serves_every_length(batch, sequence_parallel):
    reference = Tower(depth=1, bias=True)
    model = sharded_copy(reference, PLAN, sequence_parallel=sequence_parallel)
    run, before = compiled(model, **ALWAYS), len(tpcompile.reports())
    for length in (16, 15, 2, 3, 33):
        inputs = reference.inputs(batch, length)
        torch._dynamo.mark_dynamic(inputs["x"], 1)
        assert_trains_alike(run, model, reference, inputs)
    assert len(tpcompile.reports()) == before + 1
    assert len(parts_of()) >= 8
