"""The `tpcompile` command. It stands outside `tpcompile`, whose import takes seconds because of torch, so
that `--help` and most mistakes are answered at once."""

from collections.abc import Sequence

from .parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        from tpcompile.cli import run

        return run(arguments)
    except KeyboardInterrupt:
        return 130
