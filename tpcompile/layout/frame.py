"""A frame: a view of a tensor in which each rank's shard, under any of several layouts, is a box.

Resharding compares what ranks hold with what they want, which is easy for boxes. Take 8 rows on 2 ranks,
where rank 0 holds 0:4 and wants 0:2 and 4:6. In the view `[2, 2, 2]`, it holds `[0, :, :]` and wants
`[:, 0, :]`. The first two dimensions are the digits that the layouts split, and a box lists only those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from . import ranges as sets
from .layout import Layout
from .ranges import Box, Ranges
from .sizes import Shape, Size, exact
from .split import Coordinate, Digit, Split

_onto = lru_cache(maxsize=1024)(Split.onto)


@dataclass(frozen=True)
class Frame:
    """Each digit gets a dimension of its own, and so does each stretch between digits."""

    shape: Shape
    digits: tuple[tuple[int, Digit], ...]  # (dimension, digit), outermost first

    def box(self, layout: Layout, rank: Coordinate) -> Box:
        return self.boxes(layout, [rank])[0]

    def boxes(self, layout: Layout, ranks: Sequence[Coordinate]) -> list[Box]:
        columns: dict[int, list[Ranges]] = {}
        for split in layout.splits:
            i = self._index_of(split.dim, split.digit)
            owned = list(map(_onto(split, self.digits[i][1]).owned, ranks))
            columns[i] = list(map(sets.intersect, columns[i], owned)) if i in columns else owned
        every = (
            columns.get(i) or [sets.whole(d.extent)] * len(ranks) for i, (_, d) in enumerate(self.digits)
        )
        return list(zip(*every, strict=True)) or [()] * len(ranks)

    def whole_dynamic_digits(self, layout: Layout) -> list[int]:
        """The padded digits that `layout` does not split, and so stores without padding."""
        split = {self._index_of(split.dim, split.digit) for split in layout.splits}
        return [i for i, (_, digit) in enumerate(self.digits) if digit.length is not None and i not in split]

    def view(self, counts: list[Size]) -> tuple[list[Size], list[int]]:
        """The view's shape for a shard with `counts` values of each digit, and each digit's dimension."""
        shape: list[Size] = []
        places = []
        for dim, size in enumerate(self.shape):
            for i, (digit_dim, digit) in enumerate(self.digits):
                if digit_dim == dim:
                    if (repeat := exact(size, digit.period)) != 1:
                        shape.append(repeat)
                    places.append(len(shape))
                    shape.append(counts[i])
                    size = digit.block
            if size != 1:
                shape.append(size)
        return shape, places

    def _index_of(self, dim: int, digit: Digit) -> int:
        return next(
            i
            for i, (other_dim, other) in enumerate(self.digits)
            if other_dim == dim and (other == digit or not other.is_apart_from(digit))
        )


@lru_cache(maxsize=8192)
def common_frame(*layouts: Layout) -> Frame:
    """Raises `Inexpressible` if digits overlap in a way that depends on a dynamic length."""
    digits: list[tuple[int, Digit]] = []
    for split in (split for layout in layouts for split in layout.splits):
        digit = split.digit
        while clash := next(
            (d for dim, d in digits if dim == split.dim and (d == digit or not d.is_apart_from(digit))), None
        ):
            digits.remove((split.dim, clash))
            digit = digit.covering(clash)
        digits.append((split.dim, digit))
    digits.sort(key=lambda entry: (-entry[0], entry[1].nominal_order()), reverse=True)
    return Frame(layouts[0].shape, tuple(digits))
