"""`python -m bench gpu`: its order, its comparison of models, and its dry run."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from bench.gpu import models, steps
from bench.gpu.kernel_tests import ROOT
from bench.kernels.report import render
from bench.kernels.results import Results
from tests.support.checks import QUICK
from tests.support.pool import extended, on_ranks


def test_the_steps_come_in_order_and_each_case_fits_in_a_call():
    cases = steps.on_gpu()
    assert list(dict.fromkeys((case.facts["step"], case.kernel) for case in cases))[:6] == [
        (1, "peers"),
        (1, "tests"),
        (2, "model"),
        (3, "llama"),
        (3, "fully_shard"),
        (4, "attention"),
    ]
    assert len({case.name for case in cases}) == len(cases)
    assert max(case.usual_seconds for case in cases) < 520
    assert {case.facts["step"] for case in steps.on_stub()} == {1, 2, 3, 4}
    assert {case.name for case in steps.on_stub()} == steps._DRY_RUN_CASES


def test_the_llama_steps_stand_beside_their_targets():
    results = Results({"gpu": {"name": "planted"}, "torch": "", "triton": ""})
    timings = {
        name: {"median_us": time, "quartiles_us": [time, time], "host_us": 1}
        for name, time in {"tpcompile": 100, "inductor max-autotune": 120}.items()
    }
    for case in steps.on_gpu():
        if case.kernel == "llama":
            results.cases[case.name] = {"kernel": "llama", "status": "ok", "timings": timings, **case.facts}
    assert "1.20x met (1.15x" in render(results) and "1.20x missed (1.30x" in render(results)


@pytest.mark.parametrize("family", ["llama", extended("mixtral")])
@on_ranks(2)
def test_a_model_passes_and_a_gradient_that_differs_between_ranks_is_found(family):
    job, step = models.ModelCase(family, 2, False, width=64, length=16, layers=1), models._step
    variants = {"plain": partial(models.whole_loss, QUICK)}
    outcome = models.compare(job, "cpu", variants)
    assert outcome["status"] == "ok", outcome

    def spoiled(model, loss_of, ids):
        found = step(model, loss_of, ids)
        if hasattr(gradient := found["the gradient of model.norm.weight"], "to_local"):
            gradient.to_local()[0] += 1 + dist.get_rank()
        return found

    with mock.patch.object(models, "_step", spoiled):
        faults = models.compare(job, "cpu", variants)["faults"]
    assert faults[0] == "plain, in step 0, the gradient of model.norm.weight differs between ranks"
    assert "model.norm.weight is off by" in faults[1]


@pytest.mark.extended
@pytest.mark.parametrize("job", [x for x in models._with_roles(1) if x.ranks == 2], ids=lambda job: job.name)
@on_ranks(2)
def test_a_model_passes_under_each_role(job):
    variants = {"plain": partial(models.whole_loss, QUICK)}
    outcome = models.compare(replace(job, width=64, length=16), "cpu", variants)
    assert outcome["status"] == "ok", outcome


@pytest.mark.parametrize("chosen", [["--kernel", "norm"], extended([])], ids=["one case", "all"])
def test_a_dry_run_reports_no_speed_and_leaves_no_file(chosen, tmp_path):
    command = [sys.executable, "-m", "bench", "gpu", "--rehearse", "--out", tmp_path / "out", *chosen]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"4 +norm 8b-tp8-8192tok-train +ok", run.stdout)
    assert not re.search(r"\dx\b(?!\d)| us\b", run.stdout + run.stderr) and not any(tmp_path.iterdir())
