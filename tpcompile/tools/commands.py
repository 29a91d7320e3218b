"""Runs the commands that the `tpcompile` program has parsed."""

import argparse
import functools
import importlib
import sys

import torch

from tpcompile.compat.opinfo import op_infos
from tpcompile.errors import ShardingError
from tpcompile.testing.opinfo import Census
from tpcompile.testing.rule_samples import SAMPLES
from tpcompile.testing.validate import Validation, core_ops_without_a_rule, validate

from .demo.train import run_rank
from .local_ranks import RankFailure, device_type_for, devices_text, run_on_ranks


def run(arguments: argparse.Namespace) -> int:
    """The exit status: 1 if a check failed, and 2 for a mistake in what was asked."""
    if arguments.command == "demo":
        return _demo(arguments.ranks, arguments.steps)
    try:
        if arguments.command == "rules":
            return _rules(arguments.opinfo)
        return importlib.import_module(f".{arguments.command}.command", __package__).run(arguments)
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
