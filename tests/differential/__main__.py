"""Runs random programs, compares each rank with one process, and prints each failure shrunk."""

import argparse
import functools
import gc
import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from tests.support.pool import RARE_COLLECTIONS, close_pools

from .generate import generate
from .layers import generate_with_roles
from .outcome import FAULTY, MISTRACED, outcome_of, over_the_limit, reproducer
from .real import run_on_processes
from .reference import references
from .simulated import simulate


def main(arguments=None):
    given = _parser().parse_args(arguments)
    lines = given.log.read_text().splitlines() if given.log and given.log.exists() else []
    rows = {row["seed"]: row for row in map(json.loads, lines)}
    seeds = [first + i for first in given.seed for i in range(given.count)]
    for seed in (seed for seed in seeds if seed not in rows):
        rows[seed] = _run(seed, given)
        if given.log:
            with given.log.open("a") as log:
                print(json.dumps(rows[seed]), file=log)
    rows = [rows[seed] for seed in seeds]
    verdicts = Counter(row["verdict"] for row in rows)
    cost = "" if given.processes else f" in {sum(row['seconds'] for row in rows):.0f} s of CPU"
    print(f"{len(rows)} programs{cost}: {_listed(verdicts)}")
    if ops := Counter(op for row in rows if row["verdict"] == "fell back" for op in row["cause"].split()):
        print(f"Fell back: {_listed(ops)}")
    exceeded = over_the_limit(verdicts)
    for verdict, limit in exceeded.items():
        print(f"Too many programs prove nothing: {verdicts[verdict]} {verdict}, and the limit is {limit}")
    return int(bool(exceeded) or any(verdicts[verdict] for verdict in FAULTY))


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, nargs="+", default=[0], help="the first seed of each run of seeds")
    add("--count", type=int, default=1, help="how many programs to run from each")
    add("--log", type=Path, help="a file with a line of JSON per program, to resume from")
    add("--no-shrink", action="store_true", help="print only the seeds that fail")
    add("--roles", action="store_true", help="draw small Transformers, on meshes whose axes have roles")
    add("--dynamic", action="store_true", default=None, help="give every program dynamic lengths")
    add("--processes", type=int, choices=[2, 3, 4], help="run on this many real ranks, not on simulated ones")
    add("--codegen", choices=["eager", "inductor"], default="eager", help="of real ranks")
    return parser


def _run(seed, given):
    run = functools.partial(run_on_processes, codegen=given.codegen) if given.processes else simulate
    began = time.process_time()
    program, _ = (generate_with_roles if given.roles else generate)(seed, given.processes, given.dynamic)
    outcome = outcome_of(program, run)
    if outcome.verdict in FAULTY and not references(program)[0].survives_tracing():
        outcome = outcome._replace(verdict=MISTRACED)
    seconds = round(time.process_time() - began, 3)
    if outcome.verdict in FAULTY:
        print(f"Seed {seed} {outcome.verdict}: {outcome.cause}", flush=True)
        if not given.no_shrink:
            print(reproducer(program, outcome, run), flush=True)
    return {"seed": seed, "seconds": seconds, **outcome._asdict()}


def _listed(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(*RARE_COLLECTIONS)
    try:
        sys.exit(main())
    finally:
        close_pools()
