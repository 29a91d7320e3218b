"""Compiles a model for a mesh in this one process, with no GPU and no weights, and says what each rank
would do: its collectives, kernels, memory and time."""

import argparse

from . import values

HELP = "show a model's collectives, kernels, memory and time on a mesh, without a GPU"
DEFAULTS = {
    "batch": "1 for each data-parallel rank",
    "length": "2048, or the model's limit",
    "dtype": "the model's own",
}
HARDWARE = ("h100", "h200", "a100", "b200", "cpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hardware",
        type=lambda text: text.strip().lower(),
        choices=HARDWARE,
        default=HARDWARE[0],
        help="what the estimates are for (default: %(default)s)",
    )
    parser.add_argument(
        "--every-layer", action="store_true", help="compile every layer of a deep model, not just a few"
    )
    parser.add_argument(
        "--all", action="store_true", help="show every row, and not only those that fit a screen"
    )
    for name, meaning in (
        ("why", "trace a value's layout to its annotation"),
        ("grid", "draw which ranks hold a value"),
    ):
        parser.add_argument(
            f"--{name}",
            metavar="VALUE",
            action="append",
            default=[],
            help=f"{meaning}: a parameter, a module, file.py:line or a node of the graph",
        )
    parser.add_argument("--json", metavar="FILE", type=values.output_file, help="write everything as JSON")
    parser.add_argument("--html", metavar="FILE", type=values.output_file, help="write the graph as a page")
    parser.add_argument(
        "--versus",
        nargs=argparse.REMAINDER,
        help="compare with a run that differs by the flags after this, as in --versus --mesh dp=2,tp=4",
    )
