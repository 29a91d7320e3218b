"""The `tpcompile` command. It stands outside `tpcompile`, whose import takes seconds because of torch, so
that `--help` and most mistakes are answered at once."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .parser import parse

# In `tpcompile.tools`. Each has `run(arguments) -> exit status`, and is imported only if it is to run.
_MODULES = {
    "demo": "demo.command",
    "explain": "explain.command",
    "verify": "verify.command",
    "rules": "check_rules",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        from tpcompile.requirements import naming_versions

        with naming_versions():
            status = _run(arguments)
        sys.stdout.flush()
        return status
    except ImportError as error:
        print(f"tpcompile {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(arguments: argparse.Namespace) -> int:
    """The exit status: 1 if a check or a rank failed, and 2 for a mistake in what was asked."""
    from tpcompile.errors import ShardingError
    from tpcompile.tools.local_ranks import RankFailure

    try:
        return importlib.import_module(f"tpcompile.tools.{_MODULES[arguments.command]}").run(arguments)
    except RankFailure as failure:
        print(failure, file=sys.stderr)
        return 1
    except ShardingError as error:
        print(f"tpcompile {arguments.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
