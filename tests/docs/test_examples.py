"""The examples run, and the tutorial shows their code."""

import os
import re
import subprocess
import sys
import warnings

import pytest

import tpcompile
from tests.support import ROOT
from tests.support.pool import extended, on_ranks

# By stage, the collectives of its backward along the first axis.
ON_ONE_AXIS = {
    "data_parallel": {"all_reduce"},
    "fully_sharded": {"all_gather", "reduce_scatter"},
    "tensor_parallel": {"all_reduce"},
}
ON_TWO_AXES = {
    "two_axes": {"all_gather", "reduce_scatter"},
    "long_context": {"all_gather", "reduce_scatter"},
    "with_fsdp2": set(),
}


def test_the_tutorial_shows_the_examples_code():
    page, script = ((ROOT / path).read_text() for path in ("docs/tutorial.md", "examples/tutorial.py"))
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert [block for block in blocks if f"\n\n{block}\n\n" not in script] == []
    stages = re.findall(r"^def (\w+)\(llama: \w+, sample", script, re.MULTILINE)
    assert stages == ["one_device", *ON_ONE_AXIS, *ON_TWO_AXES]
    assert all(f"def {stage}(" in page for stage in stages)


def run_stage(stage):
    """The script checks itself against one process. Returns the collectives that it compiled."""
    from examples import tutorial

    before = len(tpcompile.reports())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs uncompiled")
        tutorial.main([stage, "--codegen", "eager", "--layers", "1"])
    collectives = [c for report in tpcompile.reports()[before:] for c in report.collectives]
    assert not [c for c in collectives if "lm_head" in c.cause and "the output needs" in c.cause]
    return collectives


@pytest.mark.parametrize("stage", ON_ONE_AXIS)
@on_ranks(2)
def test_stage_on_one_axis(stage):
    assert {c.kind for c in run_stage(stage) if c.phase == "backward"} == ON_ONE_AXIS[stage]


@pytest.mark.parametrize("stage", [extended(x) if x == "two_axes" else x for x in ON_TWO_AXES])
@on_ranks(4)
def test_stage_on_two_axes(stage):
    assert {c.kind for c in run_stage(stage) if (c.axis, c.phase) == ("dp", "backward")} == ON_TWO_AXES[stage]


def torchrun(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", ROOT / "examples" / script, *arguments],
        env={"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | os.environ,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.extended
def test_the_tutorial_under_torchrun_with_inductor():
    assert "with_fsdp2: losses" in torchrun(4, "tutorial.py", "long_context", "with_fsdp2")
