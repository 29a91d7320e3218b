"""Runs `tpcompile rules`, which checks each sharding rule against the unsharded op."""

import argparse

import torch

from tpcompile.compat.ops import op_infos
from tpcompile.testing.opinfo import Census
from tpcompile.testing.rule_samples import SAMPLES
from tpcompile.testing.validate import Validation, core_ops_without_a_rule, validate


def run(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    if arguments.opinfo:
        census = Census(op_infos())
        print(census)
        return 1 if census.validation.failures else 0
    calls, validation = [make() for make in SAMPLES.values()], Validation()
    for call in calls:
        validation += validate(call)
    print(f"{len({call.op for call in calls})} ops, run in {validation}")
    title = "Core ATen ops that run on gathered inputs, for lack of a rule:"
    print(title, *core_ops_without_a_rule(), sep="\n  ")
    return 1 if validation.failures else 0
