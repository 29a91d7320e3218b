"""How sequence parallelism splits the tokens of an activation."""

import contextlib
import functools
import math

from tpcompile.layout import Axis, Coordinate, Digit, Inexpressible, Layout, Split
from tpcompile.layout import ranges as sets
from tpcompile.layout.ranges import Ranges
from tpcompile.layout.sizes import nominal


@functools.lru_cache(maxsize=4096)
def scatter_tokens(layout: Layout, axes: tuple[Axis, ...]) -> Layout | None:
    """`layout`, with `axes` splitting its longest token dimension.

    One that another role splits is taken only if no other will do. Each rank's share is then split again.
    """
    ranks, sizes = math.prod(axis.size for axis in axes), layout.shape[:-1]
    taken = {split.dim for split in layout.splits if split.dim < len(sizes)}

    def length(dim: int) -> float:
        return nominal(sizes[dim]) * math.prod(s.largest_share for s in layout.splits if s.dim == dim)

    whole = [dim for dim in reversed(range(len(sizes))) if dim not in taken]
    free = [max(whole, key=length)] if whole else []
    is_even = any(isinstance(sizes[dim], int) and sizes[dim] % ranks == 0 for dim in free)
    for dim in free if is_even else sorted([*free, *sorted(taken)], key=length, reverse=True):
        with contextlib.suppress(Inexpressible):
            split = _within(layout, dim, axes) if dim in taken else Split.chunked(dim, sizes[dim], axes)
            splits = (*(other for other in layout.splits if other.dim != dim), split)
            return Layout.of(layout.shape, splits, (axis for axis in layout.partial if axis not in axes))
    return None


def _within(layout: Layout, dim: int, axes: tuple[Axis, ...]) -> Split:
    outer, size = [split for split in layout.splits if split.dim == dim], layout.shape[dim]
    digit = Digit(1, size) if isinstance(size, int) else outer[0].digit
    outer = [split.onto(digit.covering(split.digit)) for split in outer]
    ranks = math.prod(axis.size for axis in axes)

    def owned(rank: Coordinate) -> Ranges:
        held = functools.reduce(sets.intersect, (split.owned(rank) for split in outer))
        if digit.length is not None and sets.count(held) % ranks:
            raise Inexpressible  # the ranks would hold unequal numbers of slots
        return sets.select(held, Split.chunked(0, sets.count(held), axes).owned(rank))

    return Split.of(dim, digit, (*axes, *(axis for split in outer for axis in split.axes)), owned)
