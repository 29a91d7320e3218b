"""Numbers, names, tables and errors as the terminal shows them."""

import os
from collections.abc import Iterable, Sequence


def _scaled(number: float, units: Sequence[str]) -> str:
    for unit in units:
        if float(f"{number:.3g}") < 1000 or unit == units[-1]:
            break
        number /= 1000
    return (f"{number:.3g}" if number < 999.5 else f"{number:,.0f}") + unit


def size(count: float) -> str:
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def duration(seconds: float) -> str:
    return _scaled(round(seconds * 1e6, 2), (" us", " ms", " s"))


def amount(count: float) -> str:
    return _scaled(count, ("", "k", "M", "B", "T"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def short_source(source: str) -> str:
    """`file.py:line`, without the folders."""
    return os.path.basename(source)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), gap: str = "  ") -> list[str]:
    """Indented lines, with the columns numbered in `right` aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [(cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)] for row in rows
    )
    return [f"  {gap.join(row)}".rstrip() for row in cells]


def printable(text: str) -> str:
    """Escapes control characters, since names come from the user's files."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def root_cause(error: BaseException) -> BaseException:
    """The error that Dynamo or Inductor has wrapped in one of its own."""
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    return error
