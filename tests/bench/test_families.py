"""`python -m bench families` tells right from wrong, and outlives a family that fails."""

import json
import subprocess
import sys

import pytest
import torch

import tpcompile
from bench.families.check import differences
from bench.families.tiny import tiny_batch, tiny_model
from tests.support import ROOT
from tests.support.checks import tp_mesh
from tests.support.pool import on_ranks

# The command, with a fault in the second rank for each of four families.
WITH_FAULTS = """
import os, sys, time
import torch.distributed as dist
from bench.__main__ import main
from bench.families import check, command
from tpcompile import ShardingError

def refuse():
    raise ShardingError("no")

faults = {"gpt2": lambda: time.sleep(99), "bert": lambda: os._exit(3), "opt": refuse}

def check_family(family, mesh, roles):
    if dist.get_rank() == 1:
        faults.get(family, int)()
    return check.Outcome(family, check.WRONG if family == "phi" and dist.get_rank() else check.RIGHT)

command.check_family = check_family
sys.exit(main())
"""


def sweep(log, *arguments, start=("-m", "bench")):
    command = [sys.executable, *start, "families", "--json", log, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done.returncode, [json.loads(line) for line in log.read_text().splitlines()]


def test_a_small_gradient_is_judged_by_its_own_size():
    expected = {"loss": torch.tensor(2.0), "large.grad": torch.ones(4), "small.grad": torch.full((4,), 1e-4)}
    assert not list(differences(expected | {"unused.grad": torch.zeros(2)}, expected))
    for small in (torch.full((4,), 1.01e-4), torch.full((4,), torch.nan), torch.full((1,), 1e-4), None):
        (difference,) = differences(expected | {"small.grad": small}, expected)
        assert difference.startswith("small.grad")


def test_a_tiny_model_keeps_each_kind_of_layer():
    config = tiny_model("qwen3_next").config
    assert config.layer_types == ["linear_attention", "full_attention"]
    assert (config.linear_num_key_heads, config.linear_num_value_heads, config.num_experts) == (2, 4, 4)


@pytest.mark.extended
def test_the_sweep_resumes_and_outlives_its_ranks(tmp_path):
    log = tmp_path / "log"
    log.write_text(json.dumps({"family": "mamba", "verdict": "refused"}) + "\n")
    families = ["mamba", "gpt2", "bert", "opt", "phi", "llama"]
    status, lines = sweep(log, "--timeout", "5", *families, start=("-c", WITH_FAULTS))
    assert [line["family"] for line in lines] == families
    assert [line["verdict"] for line in lines[1:]] == ["crashed", "crashed", "refused", "wrong", "right"]
    assert lines[1]["details"] == ["It did not end in 5 seconds."]
    assert status == 1


@pytest.mark.extended
@on_ranks(2)
def test_plan_inference_ends_where_reshapes_form_a_cycle():
    plan = tpcompile.infer_plan(tiny_model("prophetnet"), tp_mesh(), example_inputs=tiny_batch())
    assert [spec for name, spec in plan.items() if name.endswith("intermediate.weight")] == [("tp", None)]


@pytest.mark.extended
def test_a_real_family(tmp_path):
    status, (llama,) = sweep(tmp_path / "log", "llama")
    assert (status, llama["verdict"], llama["collectives"], llama["moves_weights"]) == (0, "right", 7, False)
