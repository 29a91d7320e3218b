"""Long runs stay flat, and follow one process. `python -m bench soak` and `fine-tune` run them in full."""

import json
import os
import subprocess
import sys

import pytest
import torch

from bench import fine_tune, soak
from tests.support import ROOT
from tests.support.checks import compiled, sharded_copy, train_step
from tests.support.models import PLAN, Tower
from tests.support.pool import extended, on_ranks


@pytest.mark.parametrize("transport", ["peer", extended("process_group")])
@on_ranks(2)
def test_steps_of_changing_lengths_leave_nothing_behind(transport):
    reference = Tower(depth=1, dropout=0.1)
    model = sharded_copy(reference, PLAN)
    run = compiled(model, dynamic=True, transport=transport)

    def step(length):
        train_step(run, reference.inputs(length=length))
        model.zero_grad()

    grown = soak.leaks_in(soak.soak(step, steps=200, longest=128, samples=1))
    assert not grown, grown


@pytest.mark.extended
def test_a_leak_of_one_small_thing_in_each_step_is_found():
    kept, descriptors = [], []

    def step(length):
        kept.append(torch.ones(64))
        if length == 9:
            descriptors.append(os.open(os.devnull, os.O_RDONLY))

    found = soak.leaks_in(soak.soak(step, steps=2000, longest=128, samples=1))
    for descriptor in descriptors:
        os.close(descriptor)
    assert set(found) == {"heap_bytes", "python_blocks", "descriptors"}


def bench(line, folder):
    command = [sys.executable, "-m", "bench", *line.split(), "--json", folder / "results.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "results.json").read_text())


@pytest.mark.extended
def test_the_soak_command(tmp_path):
    results = bench("soak --steps 100 --codegen eager --sequence-parallel", tmp_path)["results"]
    for work in ("training", "generation"):
        assert [[sample["step"] for sample in rank] for rank in results[work]] == [
            [0, 20, 40, 60, 80, 100]
        ] * 2
        assert all(sample["graphs"] for rank in results[work] for sample in rank)


@pytest.mark.extended
def test_the_fine_tune_command_on_a_real_checkpoint(tmp_path):
    results = bench("fine-tune --steps 3 --length 8 --codegen eager", tmp_path)
    assert len(results["sharded"]) == 3
    assert results["sharded"] == pytest.approx(results["one_process"], rel=1e-4)


def test_a_loss_that_is_not_a_number_is_not_close():
    assert fine_tune.largest_difference([2.0, 3.0], [2.0, 4.0]) == 0.25
    assert not fine_tune.largest_difference([2.0, float("nan"), 2.0], [2.0] * 3) <= fine_tune.TOLERANCE
