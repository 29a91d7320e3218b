"""Runs the command that the `tpcompile` program has parsed."""

import argparse
import importlib
import sys

from tpcompile.errors import ShardingError

from .local_ranks import RankFailure

# Each has `run(arguments) -> exit status`, and is imported only if it is the one that runs.
_MODULES = {
    "demo": ".demo.command",
    "explain": ".explain.command",
    "verify": ".verify.command",
    "rules": ".check_rules",
}


def run(arguments: argparse.Namespace) -> int:
    """The exit status: 1 if a check or a rank failed, and 2 for a mistake in what was asked."""
    try:
        return importlib.import_module(_MODULES[arguments.command], __package__).run(arguments)
    except RankFailure as failure:
        print(failure, file=sys.stderr)
        return 1
    except ShardingError as error:
        print(f"tpcompile {arguments.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
