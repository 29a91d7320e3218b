"""Draws which ranks hold which part of a tensor."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy

from tpcompile.layout import Digit, Layout, Split

from ..text import table
from .why import NamedValue

Part = TypeVar("Part")
IndexRange = tuple[int, int, int]  # a dimension, and a range of its indices
MAX_ROWS, MAX_COLUMNS, MAX_RANKS_SHOWN = 10, 4, 4


def grid(mesh: Mapping[str, int], value: NamedValue) -> str:
    """Split dimensions are rows. The last is the columns if there are several, or if it ends the shape."""
    layout = value.node.layout
    assert layout is not None
    lines = [f"{value.title}: {value.node.type}, by the ranks that hold each part"]
    dims = sorted({split.dim for split in layout.splits})
    pieces = [_ranges(layout, dim) for dim in dims]
    is_wide = len(dims) > 1 or (dims == [len(layout.shape) - 1] and len(pieces[0]) <= MAX_COLUMNS)
    columns = _elided([(piece,) for piece in pieces.pop()] if is_wide else [()], MAX_COLUMNS)
    rows = _elided(list(itertools.product(*(_near_the_ends(each) for each in pieces))), MAX_ROWS)
    cells = [["", *(_label(column) for column in columns)]] if is_wide else []
    for row in rows:
        held = ("..." if row is None or x is None else _ranks(mesh, layout, row + x) for x in columns)
        cells.append([_label(row), *(f"| {ranks}" for ranks in held)])
    lines += table(cells)
    if layout.partial:
        axes = " and ".join(axis.name for axis in layout.partial)
        lines.append(f"  Along {axes} the ranks hold partial results, whose {layout.reduction} is the value.")
    return "\n".join(lines)


def _ranges(layout: Layout, dim: int) -> list[IndexRange]:
    splits = [split.onto(Digit(1, int(layout.shape[dim]))) for split in layout.splits if split.dim == dim]
    edges = sorted({edge for split in splits for ranges in split.ranges for pair in ranges for edge in pair})
    return [(dim, start, stop) for start, stop in itertools.pairwise(edges)]


def _near_the_ends(pieces: list[IndexRange]) -> list[IndexRange]:
    """Drops the middle, which `_elided` would hide anyway, so that the product of dimensions stays small."""
    return pieces if len(pieces) <= 4 * MAX_ROWS else pieces[: 2 * MAX_ROWS] + pieces[-2 * MAX_ROWS :]


def _elided(parts: Sequence[Part], most: int) -> list[Part | None]:
    """The first few and the last, with None for those between."""
    return [*parts] if len(parts) <= most else [*parts[: most - 2], None, parts[-1]]


def _label(pieces: tuple[IndexRange, ...] | None) -> str:
    if pieces is None:
        return "..."
    return ", ".join(f"dim {dim} {start}:{stop}" for dim, start, stop in pieces) or "all"


def _ranks(mesh: Mapping[str, int], layout: Layout, pieces: tuple[IndexRange, ...]) -> str:
    index = {dim: start for dim, start, _ in pieces}
    places = dict(zip(mesh, numpy.indices(tuple(mesh.values()), sparse=True), strict=True))
    holds = numpy.ones(tuple(mesh.values()), dtype=bool)
    for split in layout.splits:
        holds &= _holders(split, index[split.dim])[tuple(places[axis.name] for axis in split.axes)]
    ranks = _elided(numpy.flatnonzero(holds).tolist(), MAX_RANKS_SHOWN)
    return " ".join("..." if rank is None else str(rank) for rank in ranks)


def _holders(split: Split, index: int) -> numpy.ndarray:
    digit = index // int(split.digit.block) % split.digit.extent
    owns = [any(start <= digit < stop for start, stop in ranges) for ranges in split.ranges]
    return numpy.reshape(owns, [axis.size for axis in split.axes])
