"""Check, time and tune on one GPU, and write the tuning table and the figures."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bench.gpu import steps
from bench.gpu.kernel_tests import ROOT
from bench.kernels import running
from bench.kernels.cases import Case, select
from bench.kernels.results import CEILINGS, NOT_RUN, Results
from bench.kernels.setting import Setting
from bench.text import aligned
from tpcompile_kernels.files import write_atomically
from tpcompile_kernels.runtime.table import SHIPPED, Table
from tpcompile_kernels.tuning.cache import software
from tpcompile_kernels.tuning.verdicts import is_reproducible, verdict_of
from tpcompile_kernels.tuning.worker import Worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("dist/gpu"),
        metavar="DIR",
        help="for the results; a second run goes on from them (dist/gpu)",
    )
    parser.add_argument("--seconds", type=float, default=520, help="stop after this time (520)")
    parser.add_argument(
        "--step", type=int, nargs="+", choices=range(1, 5), default=range(1, 5), help="run only these steps"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run each step on a stub GPU; no speeds, and no files"
    )
    parser.add_argument("--on-stub", action="store_true", help=argparse.SUPPRESS)
    running.add_case_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.rehearse and arguments.cpu:
        sys.exit("bench gpu: a dry run uses a stub GPU. Pass either --rehearse or --cpu.")
    if arguments.rehearse and not arguments.on_stub:
        command = [sys.executable, "-m", "bench", *sys.argv[1:], "--on-stub"]
        return subprocess.run([sys.executable, "-m", "tests.stub_gpu", *command], cwd=ROOT).returncode
    try:
        setting = running.setting_for(arguments.cpu)
        cases = steps.on_stub() if arguments.rehearse else steps.on_cpu() if arguments.cpu else steps.on_gpu()
        cases = [case for case in cases if case.facts["step"] in arguments.step]
        cases = select(cases, arguments.kernel, arguments.shape)
        if arguments.rehearse:
            return dry_run([case for case in cases if case.kernel != CEILINGS], setting)
        return tune(cases, setting, arguments.out, arguments.seconds)
    except ValueError as error:
        sys.exit(f"bench gpu: {error}")


def dry_run(cases: Sequence[Case], setting: Setting) -> int:
    setting = replace(setting, sweep=True, dry_run=True)
    with closing(Worker()) as worker, tempfile.TemporaryDirectory() as folder:
        results = Results(running.describe(worker, setting.device))
        running.run_cases(cases, setting, worker, results, Path(folder, running.RESULTS_FILE), math.inf)
    print("Dry run on a stub GPU: no result is checked, and no speed is measured.\n")
    rows = [["step", "case", "status", "kernels"]]
    for name, result in results.cases.items():
        rows.append([str(result["step"]), name, result["status"], " ".join(result.get("kernels", []))])
    print(aligned(rows))
    for name, result in results.cases.items():
        if result["status"] != "ok":
            print(f"\n{name}: {result['reason']}\n{result.get('traceback') or result.get('output', '')}")
    return running.exit_status(cases, results)


def tune(cases: Sequence[Case], setting: Setting, folder: Path, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    running.make_folder(folder)
    path = folder / running.RESULTS_FILE
    with closing(Worker()) as worker:
        results = _resumed(Results(running.describe(worker, setting.device) | {"swept": True}), path)
        running.run_cases(cases, replace(setting, sweep=True), worker, results, path, deadline)
    table = tuning_table(results)
    if table is not None:
        write_atomically(folder / table.file_name, table.to_json())
    running.publish(results, folder)
    if table is not None:
        print(f"To ship {len(table.tiles)} tiles and {len(table.verdicts)} verdicts:")
        print(f"  install -D -m 644 {folder / table.file_name} {SHIPPED / table.file_name}")
    if left := sum(results.cases[case.name]["status"] == NOT_RUN for case in cases):
        print(f"{left} cases are left. Run the same command again to go on.")
    return running.exit_status(cases, results)


def _resumed(fresh: Results, path: Path) -> Results:
    if not path.exists():
        return fresh
    earlier = Results.read(path)
    if not earlier.machine.get("swept"):
        raise ValueError(f"{path} comes from `bench kernels`, which tunes nothing. Choose another --out.")
    changed = [name for name in software() if earlier.machine.get(name) != fresh.machine[name]]
    if changed or earlier.gpu != fresh.gpu:
        what = ", ".join(changed) or "the GPU"
        raise ValueError(f"{what} changed since {path} was measured. Choose another --out.")
    return earlier


def tuning_table(results: Results) -> Table | None:
    """It holds the models' shapes. A case that crashed or ran out of memory gives no verdict."""
    decided = [
        result
        for result in results.cases.values()
        if "key" in result and "rank" in result and is_reproducible(result)
    ]
    if results.gpu is None or not decided:
        return None
    verdicts = {result["key"]: verdict_of(result, results.gpu) for result in decided}
    provenance = {name: results.machine[name] for name in (*software(), "commit")}
    return Table(results.gpu, provenance, running.tuned_tiles(results), verdicts)
