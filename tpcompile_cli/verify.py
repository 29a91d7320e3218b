"""Runs one step of a model with random weights twice: sharded, on ranks that it starts, and unsharded. Names
the first op whose value or gradient differs, and then exits with 1."""

import argparse
import json

from . import values

HELP = "run a model sharded and unsharded, and name the first op that differs"
DEFAULTS = {
    "batch": "2 for each data-parallel rank",
    "length": "32",
    "dtype": "float32, which shows the smallest errors; for a function, its own",
}
_OPTIONS = {
    "kernels": (("auto", "triton", "torch"), "triton also runs them on a CPU, interpreted"),
    "overlap": (("auto", "always", "off"), "always splits the tokens into parts that overlap"),
    "transport": (("auto", "peer", "process_group"), "what carries the collectives"),
    "codegen": (
        ("eager", "inductor"),
        "inductor adds a run of its code, to compare with the unsharded model",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", metavar="N", type=values.positive, help="keep only the first N layers")
    parser.add_argument(
        "--config",
        metavar="KEY=VALUE",
        type=_change,
        action="append",
        default=[],
        help="change a Hugging Face config, as in vocab_size=1024. May be repeated",
    )
    parser.add_argument(
        "--dynamic", action="store_true", help="compile for all sizes, which pads split lengths"
    )
    for name, (choices, meaning) in _OPTIONS.items():
        parser.add_argument(
            f"--{name}", choices=choices, default=choices[0], help=f"{meaning} (default: {choices[0]})"
        )


def _change(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not all(name.isidentifier() for name in key.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a change. Write it as vocab_size=1024")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except (ValueError, RecursionError):
        return key, value
