"""Checking, sweeping, timing and judging, and the process in which they run."""

import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tpcompile_kernels.tuning import timing
from tpcompile_kernels.tuning.comparison import Reference
from tpcompile_kernels.tuning.measure import measure
from tpcompile_kernels.tuning.verdicts import is_reproducible, verdict_of
from tpcompile_kernels.tuning.worker import Worker, first_line

from .tuning_support import Tripling, outcome_of, planted_timer, pretend_gpu

CPU = torch.device("cpu")
FORWARD, BACKWARD = "f tokens=128", "b tokens=128"


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    """Overrides the folder's fixture, since `measure` must fill new tensors with NaN by itself."""


def sizes(outcome):
    return {key: tile["size"] for key, tile in outcome["tiles"].items()}


@pytest.mark.quick
def test_a_sweep_takes_the_fastest_candidate_of_each_open_choice():
    timer = planted_timer(tile_1=50, tile_2=70, tpcompile=80)
    outcome = measure(Tripling(training=True), CPU, timer, {BACKWARD: {"size": 64}, "other": {"size": 1}})
    assert sizes(outcome) == {FORWARD: 32, BACKWARD: 64}
    assert list(outcome["swept"]) == [FORWARD]
    assert verdict_of(outcome, "a GPU").reason == "measured 1.25x of Inductor on a GPU"
    assert is_reproducible(outcome) and not torch.are_deterministic_algorithms_enabled()


def test_noise_moves_no_tile_and_a_stale_one_is_swept_again():
    outcome = measure(Tripling(), CPU, planted_timer(tile_1=97), {FORWARD: {"size": 8}})
    assert sizes(outcome) == {FORWARD: 16}


def test_a_wrong_candidate_is_never_timed_or_taken():
    workload = Tripling(sizes=(24, 16, 32, 64), lazy=(32,))
    outcome = measure(workload, CPU, planted_timer(tile_0=1, tile_2=1, tile_3=50), {})
    assert (outcome["status"], sizes(outcome)) == ("ok", {FORWARD: 64})
    unlaunchable, _, lazy, _ = outcome["swept"][FORWARD]
    assert "power of 2" in unlaunchable["fault"] and "off by nan" in lazy["fault"]
    assert "median_us" not in unlaunchable | lazy


def test_a_workload_with_no_right_candidate_is_wrong():
    outcome = measure(Tripling(lazy=(16, 32, 64)), CPU, planted_timer(), {})
    verdict = verdict_of(outcome, "a GPU")
    assert not verdict.use and verdict.reason.startswith("failed its check on a GPU: result 0 is off")
    assert is_reproducible(outcome) and "timings" not in outcome
    assert not is_reproducible(measure(Tripling(sizes=(24,)), CPU, planted_timer(), {}))


def constant(value, count=64, dtype=torch.float64):
    return lambda: [torch.full((count,), value, dtype=dtype)]


def out_of_memory():
    raise torch.OutOfMemoryError("planted")


@pytest.mark.parametrize(
    ("ours", "fault"),
    [
        (constant(1.019), None),
        (constant(1.021), "result 0 is off by 0.021, and 0.02 is allowed"),
        (constant(torch.nan), "result 0 is off by nan, and 0.02 is allowed"),
        (constant(1, dtype=torch.float32), "the results do not have PyTorch's shapes and dtypes"),
        (lambda: [1 + torch.rand(64).double() / 1000], "two runs gave different bits"),
    ],
)
def test_twice_pytorchs_error_is_the_limit(ours, fault):
    assert Reference(constant(1.01), constant(1), torch.bfloat16).fault(ours) == fault


def test_a_lucky_scalar_does_not_set_the_limit():
    reference = Reference(constant(1, count=1), constant(1, count=1), torch.bfloat16)
    assert reference.fault(constant(1.003, count=1)) is None and reference.fault(constant(1.005, count=1))


def test_without_memory_for_fp64_eager_pytorch_is_the_reference():
    reference = Reference(constant(1), out_of_memory, torch.bfloat16)
    assert reference.fault(constant(1.01)) is None and reference.fault(constant(1.02))
    assert not is_reproducible({"status": "wrong", "reason": "", "reference": reference.name})
    with pytest.raises(torch.OutOfMemoryError):
        reference.fault(out_of_memory)


GIB = 1 << 30


@pytest.mark.parametrize(
    ("outcome", "host_counts", "use", "said"),
    [
        (outcome_of(100, 103), False, True, "1.03x of Inductor on G"),
        (outcome_of(100, 101), False, False, "1.01x of Inductor on G, and 1.02x is needed"),
        (outcome_of(100, 105, spread=0.1), False, False, "1.05x of Inductor on G, and 1.09x is needed"),
        (outcome_of(10, 20, our_host=180), False, True, "2.00x of Inductor on G"),
        (outcome_of(10, 20, our_host=40), True, False, "0.50x of Inductor on G, limited by the host's time"),
        (outcome_of(100, 50, inductors_host=200), True, True, "2.00x of Inductor on G"),
        (
            outcome_of(100, 93, peaks=(GIB, 4 * GIB)),
            False,
            True,
            "0.93x of Inductor on G, in 25% of its memory",
        ),
        (outcome_of(100, 80, peaks=(GIB, 4 * GIB)), False, False, "0.80x of Inductor on G, in 25% of its"),
        (outcome_of(100, 93, peaks=(1024, 4096)), False, False, "0.93x of Inductor on G, and"),
    ],
    ids=[
        "faster",
        "a tie",
        "noise",
        "captured",
        "launch-bound",
        "Inductor is",
        "memory",
        "too slow",
        "few bytes",
    ],
)
def test_a_verdict(outcome, host_counts, use, said):
    verdict = verdict_of(outcome, "G", host_counts)
    assert verdict.use == use and verdict.reason.startswith(f"measured {said}")


def test_functions_are_warmed_up_and_then_take_turns():
    calls = []
    timings = timing.time_interleaved({name: partial(calls.append, name) for name in "ab"}, CPU)
    rounds = calls[2 * timing.WARM_UP_CALLS :]
    assert rounds[:6] == list("abbaab")
    assert timings["a"].samples == rounds.count("a") >= timing.MIN_ROUNDS


def test_the_gpu_is_kept_busy_while_the_host_issues_the_work(monkeypatch):
    log = []
    event = SimpleNamespace(record=lambda: log.append("event"), synchronize=dict, elapsed_time=lambda _: 250)
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.Tensor, "sum", lambda tensor: log.append("flush"))
    clock = timing.GpuClock(CPU)
    log.clear()
    device_seconds, _ = clock.sample(lambda: log.append("work"), host_seconds=3)
    assert device_seconds == 0.25
    assert log[-3:] == ["event", "work", "event"] and log.count("flush") * device_seconds > 3


def test_a_compilers_error_is_told_by_its_cause():
    with pytest.raises(Exception, match="planted") as caught:
        torch.compile(torch.neg, backend=lambda graph, inputs: out_of_memory())(torch.ones(1))
    assert first_line(caught.value) == "OutOfMemoryError: planted"
    assert first_line(ValueError("at 3:4:\n  source\n  ^\nplanted")) == "ValueError: at 3:4: planted"


def describes_its_process():
    return {"status": "ok", "id": os.getpid(), "script": getattr(sys.modules["__main__"], "__file__", None)}


def loses_the_cuda_context():
    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fault
    fault()


def is_running(process):
    status = Path(f"/proc/{process}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_the_worker_is_replaced_only_when_a_job_breaks_it():
    with closing(Worker()) as worker:
        jobs = [describes_its_process, out_of_memory, describes_its_process, loses_the_cuda_context]
        first, raised, second, _, third = (worker.run(job, 120) for job in [*jobs, describes_its_process])
        assert first["id"] == second["id"] != third["id"] and first["script"] is None
        assert (raised["status"], raised["reason"]) == ("error", "OutOfMemoryError: planted")
        assert worker.run(partial(time.sleep, 600), seconds=0.1)["status"] == "timeout"
        assert not is_running(first["id"]) and not is_running(third["id"])
        assert worker.run(partial(time.sleep, 600), 600, is_cancelled=lambda: True)["status"] == "timeout"


@pytest.mark.extended
def test_the_worker_ends_with_a_script_that_is_killed(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import functools, os, signal, time\n"
        "from tpcompile_kernels.tuning.worker import Worker\n"
        "worker = Worker()\n"
        "print(worker.run(os.getpid, 120), flush=True)\n"
        "signal.alarm(1)\n"
        "worker.run(functools.partial(time.sleep, 60), 120)\n"
    )
    child = int(subprocess.run([sys.executable, script], capture_output=True, timeout=120).stdout)
    deadline = time.monotonic() + 20
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(child)
