"""Shards every causal language model of transformers at a tiny size, and compares it with one process."""

import argparse
import dataclasses
import functools
import gc
import json
import os
import signal
import tempfile
import time
import warnings
from pathlib import Path

import torch.distributed as dist
import transformers

from bench.text import aligned
from tpcompile.errors import ShardingError, suggestion
from tpcompile.tools.local_ranks import RankFailure, RankPlace, run_on_ranks
from tpcompile.tools.text import root_cause
from tpcompile_cli.values import positive

from .check import CRASHED, REFUSED, VERDICTS, WRONG, Outcome, check_family
from .tiny import causal_families, has_experts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a `model_type` (all of them)")
    parser.add_argument("--ranks", type=positive, default=2, help="on the CPU (2)")
    parser.add_argument("--experts", action="store_true", help="send the tokens of mixtures to their experts")
    parser.add_argument("--timeout", type=positive, default=300, help="seconds for each family (300)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="log a line a family, and resume from it")


def run(arguments: argparse.Namespace) -> int:
    known = causal_families()
    default = filter(has_experts, known) if arguments.experts else known
    roles = dict(data_parallel="dp", expert_parallel="dp") if arguments.experts else {}
    families = list(dict.fromkeys(arguments.families or default))
    for family in (family for family in families if family not in known):
        raise SystemExit(f"transformers has no causal model {family!r}. {suggestion(family, known, True)}")
    with tempfile.TemporaryDirectory() as folder:
        log = arguments.json or Path(folder, "log")
        outcomes = sweep(families, log, arguments.ranks, arguments.timeout, roles)
    print(_counts(outcomes))
    return int(any(outcome.verdict in (WRONG, CRASHED) for outcome in outcomes))


def sweep(families: list[str], log: Path, ranks: int, timeout: int, roles: dict[str, str]) -> list[Outcome]:
    """The ranks take family after family. One that raises, hangs or dies ends them, and new ranks go on."""

    def remaining() -> list[str]:
        done = _read(log)
        return [family for family in families if family not in done]

    log.touch()
    while remaining():
        try:
            run_on_ranks(functools.partial(_check_each, remaining(), log, timeout, roles), ranks, "cpu")
        except (ShardingError, RankFailure) as error:
            is_late = str(signal.strsignal(signal.SIGALRM)) in str(error)
            detail = f"It did not end in {timeout} seconds." if is_late else str(error)
            verdict = REFUSED if isinstance(error, ShardingError) else CRASHED
            _record(log, Outcome(remaining()[0], verdict, [detail]))
    done = _read(log)
    return [done[family] for family in families]


def _check_each(
    families: list[str], log: Path, timeout: int, roles: dict[str, str], place: RankPlace
) -> None:
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    transformers.logging.set_verbosity_error()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # compiling makes many objects that live long
    mesh = place.mesh({"dp": dist.get_world_size()} if roles else None)
    for family in families:
        signal.alarm(timeout)  # with no handler, it ends even a rank that waits in C++
        start = time.monotonic()
        try:
            outcome = check_family(family, mesh, roles)
        except Exception as error:
            raise root_cause(error) from None
        outcomes = [outcome] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
        if dist.get_rank() == 0:
            worst = max(outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict))
            _record(log, dataclasses.replace(worst, seconds=round(time.monotonic() - start, 1)))
        dist.barrier()  # a failure from here on is the next family's


def _record(log: Path, outcome: Outcome) -> None:
    with log.open("a") as file:
        print(json.dumps(dataclasses.asdict(outcome)), file=file)
    facts = [f"{outcome.collectives} collectives"] if outcome.graphs else []
    facts += [f"{outcome.graphs} graphs"] * (outcome.graphs > 1) + ["moves weights"] * outcome.moves_weights
    facts += [detail.strip().splitlines()[-1][:120] for detail in outcome.details[:2]]
    print(f"{outcome.family:<26}{'; '.join([outcome.verdict, *facts])}", flush=True)


def _read(log: Path) -> dict[str, Outcome]:
    try:
        outcomes = [Outcome(**json.loads(line)) for line in log.read_text().splitlines()]
    except (ValueError, TypeError):
        raise SystemExit(f"{log} is not a log of this command. Give --json another file.") from None
    return {outcome.family: outcome for outcome in outcomes}


def _counts(outcomes: list[Outcome]) -> str:
    rows = [["", "families", "move weights", "have graph breaks"]]
    for verdict in VERDICTS:
        some = [outcome for outcome in outcomes if outcome.verdict == verdict]
        counts = len(some), sum(x.moves_weights for x in some), sum(x.graphs > 1 for x in some)
        rows.append([verdict, *map(str, counts)])
    return aligned(rows)
