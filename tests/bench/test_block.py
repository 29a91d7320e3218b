"""`python -m bench block`, at a tiny size. Its figures are checked for their arithmetic, not for speed."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from bench import block
from bench.block import contenders, measure
from tests.support.pool import on_ranks

TINY = "--width 16 --heads 2 --kv-heads 2 --hidden 8 --layers 1 --length 3"
TINY += " --rounds 2 --codegen eager --device cpu"


def settings_of(line):
    block.add_arguments(parser := argparse.ArgumentParser())
    with mock.patch.object(block, "launch", lambda settings: settings):
        return block.run(parser.parse_args(f"{TINY} {line}".split()))


@pytest.mark.extended
@on_ranks(2)
def test_tuned_dtensor_has_as_few_all_reduces_as_tpcompile():
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_of(f"--work training --trace {folder} --json {folder}/results.json")
        measure.publish(settings, measure.measure(settings))
        document = json.loads(Path(folder, "results.json").read_text())
        assert (
            "tpcompile_peer::all_reduce" in Path(folder, f"training-rank{dist.get_rank()}.json").read_text()
        )
    ours, tuned, alone = document["results"]["training"].values()
    assert document["version"] == 1
    assert [row["collectives"] for row in (ours, tuned, alone)] == [
        {"tpcompile_peer::all_reduce": 4},
        {"c10d::allreduce_": 4},
        {},
    ]
    assert 0 < ours["error"] < 1e-5
    assert ours["speedup"] == pytest.approx(tuned["median_ms"] / ours["median_ms"])


@pytest.mark.extended
@on_ranks(2)
def test_the_untuned_model_is_timed_under_both_compilers():
    results = measure.measure(settings := settings_of("--work training --dtensor"))
    measure.publish(settings, results)
    _, adopted, untuned, *_ = results["training"].values()
    assert adopted["collectives"] == {"tpcompile_peer::all_reduce": 2 + 2}
    assert untuned["collectives"] == {"c10d::allreduce_": 2 + 5}
    assert adopted["over_untuned"]["speedup"] == pytest.approx(untuned["median_ms"] / adopted["median_ms"])


def test_the_share_hidden_runs_from_tuned_dtensor_to_no_communication():
    samples = {"ours": [5.0, 5.0], contenders.TUNED: [8.0, 8.0], contenders.NO_COMMUNICATION: [4.0, 4.0]}
    assert [measure._summary(name, samples, contenders.TUNED)["hidden"] for name in samples] == [0.75, 0, 1]


def test_a_shape_that_dtensor_cannot_split_is_refused():
    with pytest.raises(SystemExit, match="multiples of the 4 ranks"):
        settings_of("--ranks 4")


@pytest.mark.parametrize("line, words", [("--batch 3", "--batch must be"), ("--work token", "need --role")])
def test_a_role_refuses_what_its_baseline_cannot_run(line, words):
    with pytest.raises(SystemExit, match=words):
        settings_of(f"--role fully_shard {line}")


@pytest.mark.extended
@pytest.mark.parametrize(
    "role, baseline, sends",
    [
        ("fully_shard", "FSDP2", "reduce_scatter"),
        ("data_parallel", "DDP", "all_reduce"),
        ("context_parallel", "tpcompile's tensor parallelism", "all_to_all"),
    ],
)
def test_a_role_is_checked_and_timed_beside_its_baseline(role, baseline, sends, tmp_path):
    """In processes of its own, since measuring the peaks slows malloc for good."""
    line = f"-m bench block {TINY} --role {role} --length 8 --json {tmp_path}/out"
    subprocess.run([sys.executable, *line.split()], check=True)
    rows = json.loads((tmp_path / "out").read_text())["results"]["training"]
    ours, peer, alone = rows.values()
    assert ours["speedup"] == pytest.approx(rows[baseline]["median_ms"] / ours["median_ms"])
    assert any(sends in name.replace("alltoall", "all_to_all") for name in ours["collectives"])
    assert peer["collectives"] and not alone["collectives"]
    assert 0 < ours["error"] < 1e-5 and 0 < peer["error"] < 1e-5 and "peak_bytes" in peer


@pytest.mark.extended
@on_ranks(2)
def test_a_wrong_result_is_not_timed():
    def spoiled(model, mesh):
        model.blocks[0].mlp_norm.weight.data *= 2
        return model

    with mock.patch.object(contenders, "_tuned", spoiled), pytest.raises(SystemExit, match="DTensor differs"):
        measure.measure(settings_of("--work token"))


@pytest.mark.extended
@pytest.mark.parametrize("start", ["torchrun", "link"])
def test_the_command_runs_under_torchrun_and_behind_a_slow_link(start, tmp_path):
    if start == "link" and subprocess.run("unshare -rn true", shell=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29641"
    line = f"{torchrun} -m bench block {TINY}" if start == "torchrun" else f"-m bench block {TINY} --link"
    subprocess.run([sys.executable, *line.split(), "--work", "token", "--json", tmp_path / "out"], check=True)
    ours, *_ = json.loads((tmp_path / "out").read_text())["results"]["token"].values()
    assert ours["collectives"] == {"c10d::allreduce_" if start == "link" else "tpcompile_peer::all_reduce": 2}
