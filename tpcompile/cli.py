"""Runs the commands that `tpcompile_cli` parses."""

import argparse
import functools
import importlib
import sys

import torch

from tpcompile_cli import main

from .debug.opinfo import Census
from .debug.rule_samples import SAMPLES
from .debug.validate import Validation, core_ops_without_a_rule, validate
from .demo.train import run_rank
from .errors import ShardingError
from .runtime.local_ranks import RankFailure, device_type_for, devices_text, run_on_ranks
from .torch_internals.opinfo import op_infos

__all__ = ["main", "run"]


def run(arguments: argparse.Namespace) -> int:
    """The exit status: 1 if a check failed, and 2 for a mistake in what was asked."""
    if arguments.command == "demo":
        return _demo(arguments.ranks, arguments.steps)
    try:
        if arguments.command == "rules":
            return _rules(arguments.opinfo)
        return importlib.import_module(f".debug.{arguments.command}.command", __package__).run(arguments)
    except ShardingError as error:
        print(f"tpcompile {arguments.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2


def _demo(ranks: int, steps: int) -> int:
    device_type = device_type_for(ranks)
    print(f"Starting {ranks} rank{'s' * (ranks > 1)} on {devices_text(ranks, device_type)}", flush=True)
    try:
        run_on_ranks(functools.partial(run_rank, steps), ranks, device_type)
    except (RankFailure, ShardingError) as error:
        print(f"The demo failed: {error}", file=sys.stderr)
        return 1
    return 0


def _rules(from_opinfo: bool) -> int:
    torch.manual_seed(0)
    if from_opinfo:
        census = Census(op_infos())
        print(census)
        return 1 if census.validation.failures else 0
    calls, validation = [make() for make in SAMPLES.values()], Validation()
    for call in calls:
        validation += validate(call)
    print(f"{len({call.op for call in calls})} ops, run in {validation}")
    print(
        "Core ATen ops that run on gathered inputs, for lack of a rule:",
        *core_ops_without_a_rule(),
        sep="\n  ",
    )
    return 1 if validation.failures else 0
