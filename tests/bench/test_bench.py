import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from bench import __main__ as program
from bench.gpu import steps
from bench.gpu.command import tune
from bench.kernels import offline, running
from bench.kernels.cases import Case, cpu_cases, gpu_cases, select, workload_case
from bench.kernels.report import render
from bench.kernels.results import Results, share_of_memory
from bench.kernels.setting import Setting
from bench.kernels.targets import TARGETS
from tests.kernels.tuning_support import GPU, Tripling, planted_timer
from tests.support import ROOT
from tests.support.pool import extended
from tpcompile_kernels.runtime.table import Table, Verdict
from tpcompile_kernels.tuning.cache import software
from tpcompile_kernels.tuning.tuner import workload_key

CPU = torch.device("cpu")
MACHINE = {"gpu": {"name": GPU}, "commit": "planted", **software()}
THROUGH_THE_COMPILER = ("block", "mlp_saved", "experts_saved")


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs a command in this process. Returns its exit status or message, and its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        try:
            status = program.main()
        except SystemExit as error:
            status = error.code
        return status, capsys.readouterr().out

    return run


def row(text, start):
    (line,) = (line for line in text.splitlines() if " ".join(line.split()).startswith(start))
    return " ".join(line.split())


@pytest.mark.quick
@pytest.mark.parametrize(
    "kernels", [{"attention"}, extended({case.kernel for case in gpu_cases()} - set(THROUGH_THE_COMPILER))]
)
def test_the_cpu_mode_checks_kernels_and_reports_no_speed(kernels, bench, tmp_path):
    status, text = bench("kernels", "--cpu", "--out", tmp_path / "new", "--kernel", *kernels)
    assert status == 0, text
    cases = Results.read(tmp_path / "new" / "kernels.json").cases
    assert {case["kernel"] for case in cases.values()} == kernels | {"ceilings"}
    assert not any("timings" in case for case in cases.values())
    assert {"tpcompile", "eager", "inductor", "flash"} <= set(cases["attention tiny"]["errors"])
    assert "cudnn" in cases["attention tiny"]["unavailable"]
    assert text.count("not measured") == len(TARGETS) and "TFLOP/s" not in text


def test_the_blocks_fuse_and_the_mlp_saves_a_third_less():
    cases = [case for case in cpu_cases() if case.kernel in THROUGH_THE_COMPILER]
    training, decoding, saved, experts = (case.run(Setting(CPU, timer=None)) for case in cases)
    assert (training["status"], decoding["status"]) == ("ok", "ok")
    assert {"attention_backward", "qkv_rope_forward", "swiglu_forward", "norm_backward"} <= set(
        training["kernels"]
    )
    assert {"attention_decode", "skinny_forward"} <= set(decoding["kernels"])
    assert share_of_memory(saved, "saved_bytes") == 2 / 3
    assert "experts_backward" in experts["kernels"] and share_of_memory(experts, "saved_bytes") <= 0.6


def test_the_cases_span_llama_and_begin_with_every_target():
    cases = list(gpu_cases())
    assert len({case.name for case in cases}) == len(cases)
    mlps = [case.facts for case in cases if case.kernel == "mlp" and "rank" in case.facts]
    assert {(facts["rank"], facts["tokens"]) for facts in mlps} >= {
        (f"{model}-tp{ranks}", tokens)
        for model in ("8b", "70b")
        for ranks in (2, 4, 8)
        for tokens in (1, 16384)
    }
    whole = [case for case in steps.on_gpu() if case.facts["step"] >= 3 and case.kernel != "fully_shard"]
    first = [{"kernel": case.kernel, **case.facts} for case in whole[:19]]
    assert [facts["rank"] for facts in first] == ["8b-tp8"] * 17 + ["qwen3_30b"] * 2
    assert all(any(map(target.covers, first)) for target in TARGETS)
    chosen = select(cases, ["qkv", "decode"], ["tp8-70b-16tok"])
    assert [case.name for case in chosen[1:]] == ["decode 70b-tp8-16tok-infer", "qkv 70b-tp8-16tok-infer"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpu", "--out", "."], "Pass --cpu"),
        (["gpu", "--rehearse", "--cpu"], "either --rehearse or --cpu"),
        (["kernels", "--cpu", "--kernel", "atention"], "The kernels are attention, "),
        (["kernels", "--cpu", "--out", __file__], "--out must be a folder"),
        (["kernels", "--offline", "--kernel", "block"], "there is no kernel 'block'"),
        (["kernels", "--compare", __file__, __file__], "cannot read"),
    ],
)
def test_a_mistake_is_named(arguments, message, bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert message in bench(*arguments)[0]


def test_the_offline_mode_fails_past_a_budget(bench, monkeypatch):
    for size, status in {4096: 0, 128: 1}.items():
        monkeypatch.setattr(offline, "COVERING", [Tripling(tokens=8192, sizes=(size,))])
        found, text = bench("kernels", "--offline", "sm_90", "--kernel", "tripling")
        assert (found, "no wide loads" in text) == (status, bool(status))


def planted_results(**our_times):
    """With a roofline of 1,000 TFLOP/s and 1,000 GB/s, on which each baseline takes 1,200 us."""
    results = Results(MACHINE)
    results.cases["ceilings"] = {"kernel": "ceilings", "status": "ok", "tflop_per_s": 1e3, "gb_per_s": 1e3}
    for case in select(gpu_cases(), list(our_times), ["8b-tp8-8192tok"])[1:]:
        times = {"tpcompile": our_times[case.kernel], "eager": 2000, "inductor": 1200, "flash": 1200}
        results.cases[case.name] = case.facts | {
            "kernel": case.kernel,
            "status": "ok",
            "flops": 5 * 10**11 * (case.kernel != "norm"),
            "moved_bytes": 4 * 10**8,
            "timings": {
                name: {"median_us": time, "quartiles_us": [0.99 * time, 1.01 * time], "host_us": 30}
                for name, time in times.items()
            },
            "peak_bytes": {"tpcompile": 2**20, "eager": 2**23, "inductor": 2**21},
        }
    return results


def test_each_target_stands_beside_its_figure():
    results = planted_results(attention=1000, qkv=1000, norm=450, head_loss=1000)
    results.cases["qkv 8b-tp8-8192tok-train-bias"] |= {
        "status": "crashed",
        "reason": "planted",
        "timings": {},
    }
    text = render(results)
    assert row(text, "qkv 8b-tp8-8192tok-train ok").endswith(
        "1,000.0 2.0% 30 500.0 400 50% 1.0 1.20x inductor 2.0 1.20x met (1.15x cuBLAS + Inductor)"
    )
    assert row(text, "qkv 1.15x").endswith("met in 1 of 1 measured; 1 failed to give a figure")
    assert row(text, "attention 1.30x").endswith("1.20x 1.20x 1.20x missed in 11 of 11 measured")
    assert row(text, "attention 0.90x").endswith("cuDNN not measured")
    assert row(text, "norm 85%").endswith("89% met in 3 of 3 measured")
    assert row(text, "head_loss at most 25%").endswith("50% missed in 1 of 1 measured")


def test_the_mean_losss_memory_is_counted_beside_its_gradients():
    results = planted_results(mean_loss=1000)
    gradients = 2 * 4096 * (8192 + 16032)
    peaks = {"tpcompile": gradients + 100, "inductor": gradients + 500}
    results.cases["mean_loss 8b-tp8-8192tok-train"]["peak_bytes"] = peaks
    assert row(render(results), "mean_loss at most 25%").endswith("20% met in 1 of 1 measured")


def test_two_files_are_compared(bench, tmp_path):
    before, after = tmp_path / "before.json", tmp_path / "after.json"
    planted_results(qkv=1000, mlp=1000, head_loss=1000, norm=1).write(before)
    planted_results(qkv=1100, mlp=800, head_loss=1020).write(after)
    _, text = bench("kernels", "--compare", before, after)
    assert row(text, "qkv 8b-tp8-8192tok-train 1").endswith("1,000.0 1,100.0 +10.0% 1.20x 1.09x slower")
    assert row(text, "mlp 8b-tp8-8192tok-train 1").endswith("faster")
    assert row(text, "head_loss").endswith("within the spread") and "3 in only one" in text


def test_the_table_is_written_with_or_without_matplotlib(bench, tmp_path, monkeypatch):
    planted_results(attention=1000).write(tmp_path / "kernels.json")
    show = partial(bench, "kernels", "--show", tmp_path / "kernels.json", "--out", tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.figure", None)
        assert "matplotlib is not installed" in show()[1]
    assert "missed" in (tmp_path / "kernels.txt").read_text()
    pytest.importorskip("matplotlib")
    show()
    assert (tmp_path / "kernels.png").read_bytes().startswith(b"\x89PNG")


def crashes_once(marker, setting):
    if not marker.exists():
        marker.touch()
        os._exit(3)
    return {"status": "ok", "tiles_given": setting.tiles}


@pytest.mark.extended
def test_tuning_survives_a_crash_goes_on_later_and_writes_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(running, "describe", lambda worker, device: MACHINE)
    small, large, wrong = Tripling(), Tripling(tokens=200), Tripling(tokens=300, lazy=(16, 32, 64))
    cases = select(
        [
            Case("crash", "", partial(crashes_once, tmp_path / "marker")),
            *(
                workload_case(w, f"{w.tokens}tok", rank="8b-tp2", tokens=w.tokens, training=False, variant="")
                for w in (small, large, wrong)
            ),
        ],
        kernels=[],
        shapes=[],
    )
    cases[3] = replace(cases[3], usual_seconds=1000)

    def statuses(seconds, timer):
        assert tune(cases, Setting(CPU, timer), tmp_path, seconds) == 1
        return [result["status"] for result in Results.read(tmp_path / "kernels.json").cases.values()]

    assert statuses(500, planted_timer(tile_2=50, tpcompile=80)) == [
        "ok",
        "crashed",
        "ok",
        "not run",
        "wrong",
    ]
    text = capsys.readouterr().out
    assert "crash: the worker ended with exit code 3" in text and "1 cases are left" in text
    assert statuses(2000, planted_timer(tile_1=50, tpcompile=200)) == ["ok", "ok", "ok", "ok", "wrong"]

    table = Table.read(tmp_path / "planted-gpu-80gb.json")
    assert table.tiles == {"f tokens=128": {"size": 64}, "f tokens=256": {"size": 32}}
    assert json.loads((tmp_path / "kernels.json").read_text())["cases"]["crash"]["tiles_given"] == table.tiles
    assert table.verdicts[workload_key(small)] == Verdict(True, f"measured 1.25x of Inductor on {GPU}")
    assert not table.verdicts[workload_key(large)].use and not table.verdicts[workload_key(wrong)].use

    monkeypatch.setattr(running, "describe", lambda worker, device: MACHINE | {"kernels": "edited"})
    with pytest.raises(ValueError, match="kernels changed since"):
        statuses(500, planted_timer())


@pytest.mark.extended
def test_the_cost_benchmark_runs(tmp_path):
    parts = ["--only", "scaling", "--only", "memory", "--only", "collectives"]
    command = [sys.executable, "-m", "bench", "cost", "--small", "--out", tmp_path, *parts]
    subprocess.run(command, cwd=ROOT, check=True)
    result = json.loads((tmp_path / "cost.json").read_text())
    assert result["scaling"][0]["layers"] == 1
    assert 0 <= result["memory"][0]["over_ideal_percent"] < 5
    # GPT-NeoX runs attention and the MLP side by side, so their partial sums share a reduction.
    assert result["collectives"][0]["per_layer"] == {"forward all_reduce": 1, "backward all_reduce": 1}
