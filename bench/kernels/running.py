"""Runs cases in a worker process until their time is spent, and writes what they found as it goes."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.kernels.cases import Case
from bench.kernels.plot import plot
from bench.kernels.report import progress, render
from bench.kernels.results import NOT_RUN, Results, rejected_tiles
from bench.kernels.setting import Setting
from bench.machine import describe_machine
from tpcompile_kernels.runtime import gpu_at
from tpcompile_kernels.runtime.table import TileFields
from tpcompile_kernels.tuning.cache import software
from tpcompile_kernels.tuning.choices import precompile, usable_cores
from tpcompile_kernels.tuning.timing import time_interleaved
from tpcompile_kernels.tuning.worker import Outcome, Worker
from tpcompile_kernels.workload import Workload

RESULTS_FILE = "kernels.json"
LEAST_TIMEOUT = 120  # seconds
CASES_PER_PRECOMPILE = 24


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="check tiny cases in the interpreter; no speeds")
    parser.add_argument("--kernel", nargs="+", default=[], metavar="NAME", help="such as attention or block")
    parser.add_argument(
        "--shape", nargs="+", default=[], metavar="WORDS", help="such as 70b-tp8 or 8192tok-train"
    )


def setting_for(cpu: bool) -> Setting:
    if cpu:
        return Setting(torch.device("cpu"), timer=None)
    if not torch.cuda.is_available():
        raise ValueError("PyTorch sees no CUDA GPU. Pass --cpu to check the benchmark without one.")
    return Setting(torch.device("cuda", 0), time_interleaved)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"--out must be a folder that can be written: {error}") from error


def describe(worker: Worker, device: torch.device) -> dict[str, Any]:
    """The worker asks, so that this process holds no CUDA context."""
    machine = worker.run(partial(describe_machine, device.type), LEAST_TIMEOUT)
    if "status" in machine:
        raise ValueError(f"the worker does not start: {machine['reason']}\n{machine.get('output', '')}")
    return machine | software()


def tuned_tiles(results: Results) -> dict[str, TileFields]:
    """From the models' shapes alone, which the small cases must not decide for."""
    tuned = (result for result in results.cases.values() if result["status"] == "ok" and "rank" in result)
    return {key: tile for result in tuned for key, tile in result.get("tiles", {}).items()}


def run_cases(
    cases: Sequence[Case], setting: Setting, worker: Worker, results: Results, path: Path, deadline: float
) -> None:
    """Runs those that `results` lacks, and then those that failed before."""
    for case in cases:
        results.cases.setdefault(case.name, {"kernel": case.kernel, "status": NOT_RUN, **case.facts})
    results.write(path)
    queue = [case for case in cases if results.cases[case.name]["status"] != "ok"]
    queue.sort(key=lambda case: results.cases[case.name]["status"] != NOT_RUN)
    compiled_up_to = 0
    for index, case in enumerate(queue):
        if setting.device.type == "cuda" and case.workload is not None and index >= compiled_up_to:
            compiled_up_to = index + CASES_PER_PRECOMPILE
            _precompile(queue[index:compiled_up_to], setting, worker, deadline)
        start = time.monotonic()
        if deadline - start < case.usual_seconds:
            continue
        timeout = max(LEAST_TIMEOUT, 3 * case.usual_seconds)
        job = partial(case.run, replace(setting, tiles=tuned_tiles(results)) if setting.sweep else setting)
        outcome = worker.run(job, min(timeout, deadline - start))
        if outcome["status"] == "timeout" and deadline - start < timeout:
            return  # the run's time is spent, and the case is not to blame
        seconds = round(time.monotonic() - start, 1)
        results.cases[case.name] = {"kernel": case.kernel, **case.facts, **outcome, "seconds": seconds}
        results.write(path)
        print(progress(case.name, results.cases[case.name]), file=sys.stderr, flush=True)


def _precompile(cases: Sequence[Case], setting: Setting, worker: Worker, deadline: float) -> None:
    """On all cores, and never while a case is timed. It takes at most half of the time left."""
    workloads = [case.workload for case in cases if case.workload is not None]
    start = time.monotonic()
    if workloads and deadline - start > LEAST_TIMEOUT / 4:
        job = partial(_compile_candidates, workloads, setting.device)
        outcome = worker.run(job, min(2 * LEAST_TIMEOUT, (deadline - start) / 2))
        outcome["seconds"] = time.monotonic() - start
        print(progress(f"(compiling for {len(workloads)} cases)", outcome), file=sys.stderr, flush=True)


def _compile_candidates(workloads: Sequence[Workload], device: torch.device) -> Outcome:
    binaries = precompile(workloads, gpu_at(device).target, usable_cores())
    return {"status": "ok", "reason": f"{binaries} binaries"}


def publish(results: Results, folder: Path) -> None:
    """Prints the table, and writes it and the plot."""
    text = render(results)
    (folder / "kernels.txt").write_text(text + "\n")
    print(text)
    print(plot(results, folder / "kernels.png"))


def exit_status(cases: Sequence[Case], results: Results) -> int:
    """0 only if every case ran, and it and all its candidates were right."""
    chosen = [results.cases[case.name] for case in cases]
    return 0 if all(result["status"] == "ok" and not rejected_tiles(result) for result in chosen) else 1
