"""The layout of a value: which rank holds which of its elements, and whether as copies or partial results."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

from . import ranges as sets
from .sizes import Shape, Size, divide, exact, nominal, plain
from .split import Axis, Coordinate, Digit, Inexpressible, Split, canonical, coordinates

Reduction: TypeAlias = Literal["sum", "max", "min"]


@dataclass(frozen=True)
class Layout:
    """A rank owns the elements that all of `splits` give it, and stores them in ascending order.

    Ranks that own the same element hold partial results of `reduction` if they differ along a `partial`
    axis, as with DTensor's `Partial`, and copies otherwise. With 2 KV heads on 4 ranks, two ranks own each
    head. In forward they hold copies. In backward each holds part of the gradient, which must be summed.

    Build one with `Layout.of`, which makes equal layouts compare equal.
    """

    shape: Shape
    splits: tuple[Split, ...] = ()
    partial: tuple[Axis, ...] = ()
    reduction: Reduction = "sum"

    @staticmethod
    def of(
        shape: Iterable[Size],
        splits: Iterable[Split] = (),
        partial: Iterable[Axis] = (),
        reduction: Reduction = "sum",
    ) -> "Layout":
        return _canonical_layout(tuple(shape), tuple(splits), tuple(sorted(set(partial))), reduction)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the cached hash, since the hashes of names differ from process to process."""
        return Layout, (self.shape, self.splits, self.partial, self.reduction)

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.splits, self.partial, self.reduction))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The axes along which ranks hold different data."""
        return tuple(sorted({*self.partial, *(axis for split in self.splits for axis in split.axes)}))

    @property
    def is_replicated(self) -> bool:
        return not self.axes

    @cached_property
    def largest_share(self) -> float:
        """The fraction of the elements on the fullest rank."""
        return math.prod(split.largest_share for split in self.splits)

    @cached_property
    def nominal_elements(self) -> int:
        return math.prod(map(nominal, self.shape))

    def splits_on(self, axis: Axis) -> tuple[Split, ...]:
        return tuple(split for split in self.splits if axis in split.axes)

    def is_disjoint_along(self, axis: Axis) -> bool:
        return _is_disjoint(self.splits_on(axis), axis)

    def local_shape(self, rank: Coordinate) -> Shape:
        shape = list(self.shape)
        for split in self.splits:
            digit = split.digit
            repeat = exact(shape[split.dim], digit.extent if digit.length is None else digit.length)
            shape[split.dim] = plain(repeat * sets.count(split.owned(rank)) * digit.slot_rows)
        return tuple(shape)

    def gathered(self, axis: Axis) -> "Layout":
        """This layout, replicated along `axis`."""
        return _gathered(self, axis)

    def with_partial(self, axes: Iterable[Axis], reduction: Reduction) -> "Layout":
        return Layout.of(self.shape, self.splits, axes, reduction)

    def __str__(self) -> str:
        parts = [_describe(split, self.shape[split.dim]) for split in self.splits]
        parts += [f"{axis.name}: partial {self.reduction}" for axis in self.partial]
        return "; ".join(parts) or "replicated"


@lru_cache(maxsize=65536)
def _canonical_layout(
    shape: Shape, splits: tuple[Split, ...], partial: tuple[Axis, ...], reduction: Reduction
) -> Layout:
    splits = canonical(splits) if 0 not in shape else ()
    partial = tuple(a for a in partial if not _is_disjoint(tuple(s for s in splits if a in s.axes), a))
    uses = [*partial, *(axis for split in splits for axis in split.axes)]
    for split in splits:
        if divide(shape[split.dim], split.digit.period) is None:
            raise Inexpressible
        # Resharding goes one axis at a time, and each stage must again be a layout.
        if len(split.axes) > 1 and any(uses.count(axis) > 1 for axis in split.axes):
            raise Inexpressible
    return _interned(Layout(shape, splits, partial, reduction if partial else "sum"))


@lru_cache(maxsize=65536)
def _interned(layout: Layout) -> Layout:
    """Equal layouts are mostly one object, which makes them quick keys."""
    return layout


@lru_cache(maxsize=65536)
def _gathered(layout: Layout, axis: Axis) -> Layout:
    kept = [split for split in layout.splits if split.axes != (axis,)]
    splits = (split.gathered(axis) if axis in split.axes else split for split in kept)
    return Layout.of(layout.shape, splits, (a for a in layout.partial if a != axis), layout.reduction)


@lru_cache(maxsize=8192)
def _is_disjoint(splits: tuple[Split, ...], axis: Axis) -> bool:
    others = sorted({a for split in splits for a in split.axes} - {axis})
    for rank in coordinates(others):
        boxes = [tuple(split.owned({**rank, axis: i}) for split in splits) for i in range(axis.size)]
        if not sets.are_disjoint(boxes):
            return False
    return True


def _describe(split: Split, size: Size) -> str:
    digit = split.digit
    text = f"{'+'.join(axis.name for axis in split.axes)}: dim {split.dim}"
    repeat = exact(size, digit.period)
    if repeat != 1:
        text += f" in each of {repeat}"
    if digit.length is not None:
        return text + " padded"
    if split.ranges != sets.chunks(digit.extent, len(split.ranges)) or digit.extent != len(split.ranges):
        text += " as " + "|".join(_describe_ranges(ranges, digit) for ranges in split.ranges)
    return text


def _describe_ranges(ranges: sets.Ranges, digit: Digit) -> str:
    return ",".join(f"{start * digit.block}:{stop * digit.block}" for start, stop in ranges) or "-"
