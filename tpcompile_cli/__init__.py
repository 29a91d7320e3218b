"""The `tpcompile` command. It stands outside `tpcompile`, whose import takes seconds because of torch, so
that `--help` and most mistakes are answered at once."""

import os
import sys
from collections.abc import Sequence

from .parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        from tpcompile.requirements import naming_versions
        from tpcompile.tools.commands import run

        with naming_versions():
            status = run(arguments)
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
