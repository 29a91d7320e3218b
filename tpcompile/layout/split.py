"""A split: which ranks own which indices of one dimension."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import sympy

from . import ranges as sets
from .ranges import Ranges
from .sizes import Size, SlotRows, divide, exact, nominal, plain, ratio


class Axis(NamedTuple):
    name: str
    size: int


Coordinate: TypeAlias = Mapping[Axis, int]


class Inexpressible(Exception):
    """No layout describes the requested ownership."""


def coordinates(axes: Iterable[Axis]) -> Iterator[dict[Axis, int]]:
    """Every rank's place on `axes`, the first axis changing slowest."""
    axes = tuple(axes)
    for place in itertools.product(*(range(axis.size) for axis in axes)):
        yield dict(zip(axes, place, strict=True))


@dataclass(frozen=True)
class Digit:
    """The part `(index // block) % extent` of a dimension's index, like a digit of a mixed-radix number.

    When `[3, 4]` is flattened to 12, `Digit(4, 3)` is the row and `Digit(1, 4)` the column. So a split of
    either still describes the flattened tensor, and the reshape moves no data.

    With a dynamic `length`, the part `(index // block) % length` is padded to `extent` equal slots, and the
    digit is the slot's number. At a length of 7, `Digit(1, 2, length)` is 0 for indices 0:4, and 1 for
    indices 4:7 and one row of padding.
    """

    block: Size
    extent: int
    length: "Size | None" = None

    @property
    def period(self) -> Size:
        return plain(self.block * (self.extent if self.length is None else self.length))

    @property
    def slot_rows(self) -> Size:
        return 1 if self.length is None else plain(SlotRows(self.length, self.extent))

    def is_apart_from(self, other: "Digit") -> bool:
        """Whether the two do not overlap, so that they could be separate dimensions of a view."""
        return divide(self.block, other.period) is not None or divide(other.block, self.period) is not None

    def covering(self, other: "Digit") -> "Digit":
        """The smallest digit whose value determines both of theirs."""
        if self == other:
            return self
        scale = ratio(other.block, self.block)
        if scale is None or self.length is not None or other.length is not None:
            raise Inexpressible
        extent = math.lcm(self.extent * scale.denominator, other.extent * scale.numerator)
        return Digit(exact(self.block, scale.denominator), extent)

    def translate(self, ranges: Ranges, onto: "Digit") -> Ranges:
        """Values of this digit as values of one that covers it."""
        if self == onto:
            return ranges
        scale = int(exact(self.block, onto.block))
        return sets.refine(ranges, self.extent, scale, onto.extent // (self.extent * scale))

    def nominal_order(self) -> tuple[int, int]:
        return nominal(self.block), nominal(self.period)


@dataclass(frozen=True)
class Split:
    """Each rank on `axes` owns the indices of dimension `dim` whose `digit` lies in its ranges.

    `Shard(0)` of 5 rows on 2 ranks is `Digit(1, 5)` with the ranges 0:3 and 3:5. Ranges may overlap, as when
    two ranks hold the same KV head, and may be empty.
    """

    dim: int
    digit: Digit
    axes: tuple[Axis, ...]
    ranges: tuple[Ranges, ...]  # in the order of `coordinates(axes)`

    def __hash__(self) -> int:
        """Samples the ranges, since there may be thousands of ranks."""
        return hash((self.dim, self.digit, self.axes, self.ranges[:8], self.ranges[-1]))

    @classmethod
    def of(
        cls, dim: int, digit: Digit, axes: Iterable[Axis], owned: Callable[[Coordinate], Ranges]
    ) -> "Split":
        axes = tuple(sorted(set(axes)))
        return cls(dim, digit, axes, tuple(owned(rank) for rank in coordinates(axes)))

    @classmethod
    def chunked(cls, dim: int, size: Size, axes: Iterable[Axis]) -> "Split":
        """`torch.chunk` by each axis in turn, or equal padded slots if the size is dynamic."""
        axes = tuple(axes)
        if not isinstance(size, int):
            slots = math.prod(axis.size for axis in axes)
            return cls(dim, Digit(1, slots, size), axes, _chunks_of_chunks(slots, (slots,)))
        return cls(dim, Digit(1, size), axes, _chunks_of_chunks(size, tuple(axis.size for axis in axes)))

    def owned(self, rank: Coordinate) -> Ranges:
        index = 0
        for axis in self.axes:
            index = index * axis.size + rank[axis]
        return self.ranges[index]

    def along(self, axis: Axis, rank: Coordinate) -> tuple[Ranges, ...]:
        """What each of `rank`'s peers on `axis` owns."""
        if axis not in self.axes:
            return (self.owned(rank),) * axis.size
        first = 0
        for other in self.axes:
            first = first * other.size + (0 if other == axis else rank[other])
        stride = math.prod(other.size for other in self.axes[self.axes.index(axis) + 1 :])
        return self.ranges[first : first + axis.size * stride : stride]

    @property
    def is_trivial(self) -> bool:
        return all(ranges == sets.whole(self.digit.extent) for ranges in self.ranges)

    @property
    def largest_share(self) -> float:
        return sets.count(self.owned(self.fullest_rank)) / self.digit.extent

    @property
    def fullest_rank(self) -> Coordinate:
        return _fullest_rank(self.moved(0, 1))

    def moved(self, dim: int, block: Size) -> "Split":
        """The same ranges on dimension `dim`, in units of `block` indices."""
        return replace(self, dim=dim, digit=replace(self.digit, block=plain(block)))

    def onto(self, digit: Digit) -> "Split":
        """The same ownership, in terms of a `digit` that covers this one."""
        if digit == self.digit:
            return self
        return replace(self, digit=digit, ranges=tuple(self.digit.translate(r, digit) for r in self.ranges))

    def gathered(self, axis: Axis) -> "Split":
        """What each rank would own after an all-gather along `axis`."""

        def pooled(rank: Coordinate) -> Ranges:
            return sets.union(itertools.chain.from_iterable(self.along(axis, rank)))

        return Split.of(self.dim, self.digit, (a for a in self.axes if a != axis), pooled)

    def factorized(self, stride: Size) -> tuple["Split", "Split"]:
        """The splits of `index // stride` and of `index % stride`. Both keep their digits' places."""
        digit = self.digit.covering(Digit(stride, 1))
        parts = _rows_and_columns(self.onto(digit), int(exact(stride, digit.block)))
        if parts is None:
            raise Inexpressible
        return parts


@lru_cache(maxsize=1024)
def _chunks_of_chunks(size: int, counts: tuple[int, ...]) -> tuple[Ranges, ...]:
    parts = [sets.whole(size)]
    for count in counts:
        parts = [
            sets.shift(piece, part[0][0] if part else 0)
            for part in parts
            for piece in sets.chunks(sets.count(part), count)
        ]
    return tuple(parts)


@lru_cache(maxsize=8192)
def _fullest_rank(split: Split) -> Coordinate:
    return max(coordinates(split.axes), key=lambda rank: sets.count(split.owned(rank)))


def _rows_and_columns(split: Split, inner: int) -> tuple[Split, Split] | None:
    """Views the digit as a matrix of `inner` columns, and returns a split of its rows and one of its columns.

    Take 8 values, of which rank 0 owns 0:2 and 4:6, and rank 1 the rest. With 4 columns, both ranks own both
    rows, and the columns are split 0:2 and 2:4. The result is None unless each rank owns the same columns in
    all of its rows: 0:3 with 2 columns is a row and a half.
    """
    outer = split.digit.extent // inner
    rows, columns = [], []
    for ranges in split.ranges:
        pair = sets.factorize(ranges, inner)
        if pair is None:
            return None
        rows.append(pair[0])
        columns.append(pair[1])
    # A rank that owns nothing is empty in both. One is enough, and the other may then be no split at all.
    if all(ranges in ((), sets.whole(inner)) for ranges in columns):
        columns = [sets.whole(inner)] * len(columns)
    elif all(ranges in ((), sets.whole(outer)) for ranges in rows):
        rows = [sets.whole(outer)] * len(rows)
    block = split.digit.block
    return (
        _without_unused_axes(replace(split, digit=Digit(plain(block * inner), outer), ranges=tuple(rows))),
        _without_unused_axes(replace(split, digit=Digit(block, inner), ranges=tuple(columns))),
    )


def _without_unused_axes(split: Split) -> Split:
    def matters(axis: Axis) -> bool:
        groups = (split.along(axis, rank) for rank in coordinates(a for a in split.axes if a != axis))
        return any(ranges != group[0] for group in groups for ranges in group)

    active = tuple(sorted(filter(matters, split.axes)))
    if active == split.axes:
        return split
    origin = dict.fromkeys(split.axes, 0)
    return Split.of(split.dim, split.digit, active, lambda rank: split.owned({**origin, **rank}))


@lru_cache(maxsize=8192)
def _simplest(split: Split) -> tuple[Split, ...]:
    """The same ownership on the shortest digits, with a separate split for each independent set of axes."""
    if split.is_trivial:
        return ()
    split = _without_unused_axes(split)
    digit = split.digit
    if digit.length is not None:
        return (split,)
    if all(ranges in ((), sets.whole(digit.extent)) for ranges in split.ranges):
        return (replace(split, digit=Digit(1, 1), ranges=tuple(r and sets.whole(1) for r in split.ranges)),)
    for inner in reversed(sympy.divisors(digit.extent)[1:-1]):
        parts = _rows_and_columns(split, inner) if _may_separate(split, inner) else None
        if parts and not set(parts[0].axes) & set(parts[1].axes):
            return _simplest(parts[0]) + _simplest(parts[1])
    return (split,)


def _may_separate(split: Split, inner: int) -> bool:
    """A quick test of whether the rows and the columns of `_rows_and_columns` could use different axes.

    That function visits every rank. This one looks only at rank 0's peers along each axis, and fails as soon
    as they differ in both their rows and their columns.
    """
    for axis in split.axes:
        rows, columns = set(), set()
        for ranges in filter(None, split.along(axis, dict.fromkeys(split.axes, 0))):
            if (pair := sets.factorize(ranges, inner)) is None:
                return False
            rows.add(pair[0])
            columns.add(pair[1])
            if len(rows) > 1 and len(columns) > 1:
                return False
    return True


def _must_merge(a: Split, b: Split) -> bool:
    """Whether their digits overlap, or are adjacent and share a mesh axis."""
    if a.dim != b.dim:
        return False
    if not a.digit.is_apart_from(b.digit):
        return True
    static = a.digit.length is None and b.digit.length is None
    adjacent = a.digit.block == b.digit.period or b.digit.block == a.digit.period
    return static and adjacent and bool(set(a.axes) & set(b.axes))


def _merged(a: Split, b: Split) -> Split:
    digit = a.digit.covering(b.digit)
    a, b = a.onto(digit), b.onto(digit)
    return Split.of(a.dim, digit, a.axes + b.axes, lambda rank: sets.intersect(a.owned(rank), b.owned(rank)))


def canonical(splits: Iterable[Split]) -> tuple[Split, ...]:
    """One form for each ownership, so that equal layouts compare equal. By dimension, and outermost first.

    Splits that overlap are intersected, and each is then put on the shortest digits. For example, of 8 rows
    let tp rank 0 own 0:2 and 4:6, and tp rank 1 the rest. That becomes `Digit(2, 2)` with the ranges 0:1 and
    1:2. And `Shard(0)` over tp and then dp becomes `Digit(4, 2)` over tp and `Digit(2, 2)` over dp.
    """
    merged: list[Split] = []
    for split in (simple for given in splits for simple in _simplest(given)):
        while other := next((other for other in merged if _must_merge(split, other)), None):
            merged.remove(other)
            split = _merged(split, other)
        merged.append(split)
    result = [simple for split in merged for simple in _simplest(split)]
    result.sort(key=lambda split: (-split.dim, split.digit.nominal_order(), split.axes), reverse=True)
    return tuple(result)
