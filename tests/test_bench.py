import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench.gpu.cases import Case, all_cases
from bench.gpu.command import run_cases, summary
from bench.gpu.contest import OURS, Contest, hold, speeds
from tpcompile_kernels.tuning.timing import MIN_ROUNDS, WARM_UP_CALLS, GpuClock, Timing, time_interleaved
from tpcompile_kernels.tuning.worker import Worker

ROOT = Path(__file__).parents[1]


def bench_gpu(*arguments):
    command = [sys.executable, "-m", "bench", "gpu", *map(str, arguments)]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=no_gpu, capture_output=True, text=True, timeout=300)


def kinds(names):
    return {name.split("-")[0] for name in names}


@pytest.mark.quick
def test_the_cpu_mode_checks_every_kind_of_case_and_reports_no_speed(tmp_path):
    done = bench_gpu("--cpu", "--out", tmp_path / "new")
    assert done.returncode == 0, done.stdout + done.stderr
    document = json.loads((tmp_path / "new" / "gpu.json").read_text())
    assert (document["version"], document["machine"]["torch"]) == (1, torch.__version__)
    cases = {case["name"].split("-")[0]: case for case in document["cases"]}
    assert set(cases) == kinds(case.name for case in all_cases("cuda"))
    assert not any("speedup" in case or "timings" in case for case in cases.values())
    assert "cudnn" in cases["attention_backward"]["unavailable"]
    assert set(cases["swiglu_forward"]["errors"]) == {OURS, "eager", "inductor", "inductor_joined"}
    assert {"attention_backward", "swiglu_forward"} <= set(cases["block_training"]["kernels"])


def test_without_a_gpu_it_names_the_cpu_mode(tmp_path):
    done = bench_gpu("--out", tmp_path)
    assert done.returncode == 1 and "Pass --cpu" in done.stderr


def raises():
    raise ValueError("planted")


def loses_the_cuda_context():
    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fault
    fault()


def reads_the_results(path):
    return {"status": "ok", "seen": [case["status"] for case in json.loads(path.read_text())["cases"]]}


def names_its_process():
    return {"status": "ok", "process": os.getpid()}


def test_it_goes_on_after_failures_and_writes_as_it_goes(tmp_path):
    path = tmp_path / "gpu.json"
    jobs = [
        names_its_process,
        raises,
        names_its_process,
        loses_the_cuda_context,
        names_its_process,
        partial(os._exit, 3),
        partial(reads_the_results, path),
    ]
    assert run_cases([Case(str(index), {}, job) for index, job in enumerate(jobs)], "cpu", path, 300) == 1
    first, raised, second, _, third, crashed, last = json.loads(path.read_text())["cases"]
    assert last["seen"] == ["ok", "error", "ok", "error", "ok", "crashed", "not run"]
    assert first["process"] == second["process"] != third["process"]
    assert raised["reason"] == "ValueError: planted"
    assert crashed["reason"] == "the worker ended with exit code 3"


def test_a_job_that_hangs_is_ended():
    assert Worker().run(partial(time.sleep, 600), seconds=0.1)["status"] == "timeout"


def contest_with(ours):
    exact = torch.ones(4, dtype=torch.float64)
    return Contest(ours=lambda: [ours()], exact=lambda: [exact], peers={"peer": lambda: [exact + 0.01]})


@pytest.mark.parametrize(("value", "status"), [(1.019, "ok"), (1.021, "wrong"), (torch.nan, "wrong")])
def test_twice_the_peers_error_is_the_limit(value, status):
    outcome = hold(contest_with(lambda: torch.full((4,), value)))
    assert json.loads(json.dumps(outcome, allow_nan=False))["status"] == status


def test_a_result_that_varies_is_wrong():
    outcome = hold(contest_with(lambda: 1 + torch.rand(4) / 1000))
    assert (outcome["status"], outcome["reason"]) == ("wrong", "two runs gave different bits")


def test_speed_is_a_ratio_to_the_fastest_peer():
    medians = {"slow": 400, OURS: 100, "fast": 150}
    timings = {name: Timing(median, (median, median), 5, 9) for name, median in medians.items()}
    result = {"name": "case", "status": "ok", **speeds(timings, flops=10**10, moved_bytes=10**8)}
    assert summary(result).split() == ["case", "ok", "1.50x", "fast", "100.0", "us", "100", "TFLOP/s"]
    assert result["timings"]["slow"]["gb_per_s"] == 250


def test_functions_are_warmed_up_and_then_take_turns():
    calls = []
    timings = time_interleaved({name: partial(calls.append, name) for name in "ab"}, torch.device("cpu"))
    rounds = calls[2 * WARM_UP_CALLS :]
    assert rounds[:6] == list("abbaab")
    assert timings["a"].samples == rounds.count("a") >= MIN_ROUNDS


def test_the_gpu_is_kept_busy_while_the_host_issues_the_work(monkeypatch):
    log = []
    event = SimpleNamespace(
        record=lambda: log.append("event"), synchronize=dict, elapsed_time=lambda end: 250
    )
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=8))
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: log.append("flush"))
    clock = GpuClock(torch.device("cpu"))
    log.clear()
    device_seconds, _ = clock.sample(lambda: log.append("work"), host_seconds=3)
    assert device_seconds == 0.25
    assert log[-3:] == ["event", "work", "event"] and log.count("flush") * device_seconds > 3


@pytest.mark.extended
def test_the_cost_benchmark_runs(tmp_path):
    parts = ["--only", "scaling", "--only", "memory", "--only", "collectives"]
    command = [sys.executable, "-m", "bench", "cost", "--small", "--out", tmp_path, *parts]
    subprocess.run(command, cwd=ROOT, check=True)
    result = json.loads((tmp_path / "cost.json").read_text())
    assert result["scaling"][0]["layers"] == 1
    assert result["memory"][0]["over_ideal_percent"] < 5
    # GPT-NeoX runs attention and the MLP side by side, so their terms share a reduction.
    assert result["collectives"][0]["per_layer"] == {"forward all_reduce": 1, "backward all_reduce": 1}
