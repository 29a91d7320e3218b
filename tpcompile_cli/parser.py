"""The commands and the flags that they share."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import explain, outputs, values, verify


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="tpcompile", description="Shards an unedited Transformer across devices.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{demo,explain,verify,rules}")
    demo = commands.add_parser(
        "demo", help="train a small Transformer on several ranks, and check it against one"
    )
    demo.add_argument(
        "--ranks", type=values.processes, default=2, help="how many processes to start (default: 2)"
    )
    demo.add_argument("--steps", type=values.positive, default=12, help="training steps (default: 12)")
    for name, module in (("explain", explain), ("verify", verify)):
        command = commands.add_parser(name, help=module.HELP, description=module.__doc__)
        _add_scenario(command, module.DEFAULTS)
        module.add_arguments(command)
    rules = commands.add_parser(
        "rules", help="run every sharding rule sharded and unsharded, and list the ops that have none"
    )
    rules.add_argument(
        "--opinfo",
        action="store_true",
        help="use PyTorch's samples of all its ops, which takes minutes and needs expecttest",
    )
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(words)
    if (changes := getattr(arguments, "versus", None)) is not None:
        # The second run has the first one's flags, overridden by those after --versus.
        arguments.versus = parser.parse_args(words[: -len(changes) - 1] + changes)
        if not changes or arguments.versus.versus is not None:
            parser.error("give --versus once, and after it the flags that differ, such as --mesh tp=4")
    if problem := outputs.find_overwrite(arguments):
        commands.choices[arguments.command].error(problem)
    return arguments


def _add_scenario(parser: argparse.ArgumentParser, defaults: dict[str, str]) -> None:
    """The flags that `explain` and `verify` share. `defaults` has each one's default, in words."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=values.model,
        help="a Hugging Face name, folder or config.json (only the config is read), or file.py:function",
    )
    parser.add_argument(
        "--mesh",
        type=values.mesh,
        required=True,
        help="such as tp=8 or dp=64,tp=8. The axis tp, or else the last, splits the weights, "
        "and the others split the batch",
    )
    parser.add_argument(
        "--plan", metavar="FILE", type=values.input_file, help="a plan in JSON or YAML (default: inferred)"
    )
    parser.add_argument(
        "--sequence-parallel", action="store_true", help="split the tokens where the features are not split"
    )
    for name, kind, meaning in (
        ("batch", values.positive, "sequences in a step, over the whole mesh"),
        ("length", values.positive, "tokens in a sequence"),
        ("dtype", values.dtype, "bfloat16, float16, float32 or float64"),
    ):
        parser.add_argument(f"--{name}", type=kind, help=f"{meaning} (default: {defaults[name]})")
    parser.add_argument("--inference", action="store_true", help="forward only, without gradients")
    parser.add_argument(
        "--loss-only", action="store_true", help="compile a function that returns only the loss"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let code from the model's repository run"
    )
