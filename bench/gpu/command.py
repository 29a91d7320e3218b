"""Check and tune every kernel on one GPU, and write the tuning table and the figures."""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.gpu import peers
from bench.kernels import running
from bench.kernels.cases import Case, cpu_cases, gpu_cases, select
from bench.kernels.results import NOT_RUN, Results
from bench.kernels.setting import Setting
from tpcompile_kernels.runtime.table import SHIPPED, Table
from tpcompile_kernels.tuning.cache import software, write_atomically
from tpcompile_kernels.tuning.judging import is_lasting, judge
from tpcompile_kernels.tuning.worker import Job, Outcome, Worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for the results; a second run goes on from them",
    )
    parser.add_argument("--seconds", type=float, default=520, help="stop after this time (520)")
    running.add_case_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        setting = running.setting_for(arguments.cpu)
        checks = [
            Case("peers", name.removeprefix("peers-"), partial(_whatever_the_setting, job))
            for name, job in peers.cases(setting.device.type)
        ]
        cases = [*cpu_cases(), *checks] if arguments.cpu else gpu_cases(early=checks)
        return tune(
            select(cases, arguments.kernel, arguments.shape), setting, arguments.out, arguments.seconds
        )
    except ValueError as error:
        sys.exit(f"bench gpu: {error}")


def _whatever_the_setting(job: Job, setting: Setting) -> Outcome:
    return job()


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
        if "key" in result and "rank" in result and is_lasting(result)
    ]
    if results.gpu is None or not decided:
        return None
    verdicts = {result["key"]: judge(result, results.gpu) for result in decided}
    provenance = {name: results.machine[name] for name in (*software(), "commit")}
    return Table(results.gpu, provenance, running.tuned_tiles(results), verdicts)
