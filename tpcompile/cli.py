"""The `tpcompile` command."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence

import torch
from torch.multiprocessing.spawn import ProcessException, spawn

from .debug.rule_samples import SAMPLES
from .debug.validate import core_ops_without_a_rule, validate
from .demo.train import run_rank


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tpcompile", description="Shards an unedited Transformer across devices."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="train a small Transformer on several ranks, and check it against one"
    )
    demo.add_argument("--ranks", type=_positive, default=2, help="how many processes to start (default: 2)")
    demo.add_argument("--steps", type=_positive, default=12, help="training steps (default: 12)")
    commands.add_parser(
        "rules", help="run every sharding rule sharded and whole, and list the ops that have none"
    )
    arguments = parser.parse_args(argv)
    return _demo(arguments.ranks, arguments.steps) if arguments.command == "demo" else _rules()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _demo(ranks: int, steps: int) -> int:
    on_gpus = torch.cuda.device_count() >= max(2, ranks)
    print(f"Starting {ranks} rank{'s' * (ranks > 1)} on {'GPUs' if on_gpus else 'the CPU'}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(run_rank, (ranks, on_gpus, steps, os.path.join(folder, "store")), ranks)
        except ProcessException as error:
            print(f"The demo failed: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


def _rules() -> int:
    torch.manual_seed(0)
    results = [validate(make()) for make in SAMPLES.values()]
    failures = [failure for result in results for failure in result.failures]
    ops, strategies = {result.op for result in results}, sum(result.strategies for result in results)
    print(f"{len(ops)} ops, run in {strategies} sharded ways: {len(failures)} wrong", *failures, sep="\n  ")
    print(
        "Core ATen ops that run on gathered inputs, for lack of a rule:",
        *core_ops_without_a_rule(),
        sep="\n  ",
    )
    return 1 if failures else 0
