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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", type=values.output_file, help="write everything as JSON")
    parser.add_argument("--html", metavar="FILE", type=values.output_file, help="write the graph as a page")
