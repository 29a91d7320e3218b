"""Tables for the terminal."""

import re
from collections.abc import Sequence

_FIGURE = re.compile(r"([-+]?[\d.,]+[x%]?)?")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Columns of figures are flush right, and empty ones are left out."""
    columns = []
    for title, *cells in zip(*rows, strict=True):
        if any(cells):
            width = max(map(len, [title, *cells]))
            pad = str.rjust if all(map(_FIGURE.fullmatch, cells)) else str.ljust
            columns.append([pad(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
