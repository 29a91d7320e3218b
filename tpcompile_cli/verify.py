"""Runs a model sharded and whole, and names the first op whose value or gradient differs."""

import argparse

HELP = "run a model sharded and whole, and name the first op that differs"
DEFAULTS = {
    "batch": "1 for each data-parallel rank",
    "length": "2048, or the model's limit",
    "dtype": "the model's own",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `verify` has beside the shared ones."""
