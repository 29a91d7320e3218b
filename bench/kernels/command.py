"""Time each kernel beside its baselines, or hold its machine code to a budget."""

import argparse
import math
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bench.kernels import offline, running
from bench.kernels.budgets import ARCHITECTURES
from bench.kernels.cases import cpu_cases, gpu_cases, select
from bench.kernels.report import compare
from bench.kernels.results import Results
from tpcompile_kernels.runtime.table import shipped_table
from tpcompile_kernels.tuning.worker import Worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_case_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("dist/bench"), metavar="DIR", help="for the results (dist/bench)"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--offline",
        nargs="*",
        choices=list(ARCHITECTURES),
        metavar="GPU",
        help=f"compile without a GPU, for all or some of {', '.join(ARCHITECTURES)}",
    )
    instead.add_argument(
        "--show", type=Path, metavar="FILE", help="make the table and plot of a results file"
    )
    instead.add_argument(
        "--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="compare two results files"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.offline is not None:
            return _compile(arguments.offline or list(ARCHITECTURES), arguments.kernel)
        if arguments.compare:
            print(compare(*map(Results.read, arguments.compare)))
            return 0
        if arguments.show:
            results = Results.read(arguments.show)
            running.make_folder(arguments.out)
            running.publish(results, arguments.out)
            return 0
        return _measure(arguments)
    except ValueError as error:
        sys.exit(f"bench kernels: {error}")


def _compile(architectures: list[str], kernels: list[str]) -> int:
    uses = offline.all_uses()
    known = dict.fromkeys(use.name for use in uses)
    if unknown := set(kernels) - known.keys():
        raise ValueError(f"there is no kernel {unknown.pop()!r}. The kernels are {', '.join(known)}.")
    over_budget = False
    for architecture in architectures:
        findings = offline.inspect([use for use in uses if use.name in (kernels or known)], architecture)
        print(offline.render(findings), end="\n\n", flush=True)
        over_budget |= any(finding.faults for finding in findings)
    return int(over_budget)


def _measure(arguments: argparse.Namespace) -> int:
    setting = running.setting_for(arguments.cpu)
    cases = select(cpu_cases() if arguments.cpu else gpu_cases(), arguments.kernel, arguments.shape)
    running.make_folder(arguments.out)
    with closing(Worker()) as worker:
        results = Results(running.describe(worker, setting.device))
        if results.gpu is not None:
            setting = replace(setting, tiles=shipped_table(results.gpu).tiles)
        running.run_cases(cases, setting, worker, results, arguments.out / running.RESULTS_FILE, math.inf)
    running.publish(results, arguments.out)
    return running.exit_status(cases, results)
