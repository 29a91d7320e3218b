"""Sets of indices as sorted, disjoint `[start, stop)` pairs, and boxes of them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]
# One set per dimension; the box is their Cartesian product.
Box: TypeAlias = tuple[Ranges, ...]


def union(pairs: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pair for pair in pairs if pair[0] < pair[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return tuple(merged)


def whole(extent: int) -> Ranges:
    return ((0, extent),) if extent else ()


def count(ranges: Ranges) -> int:
    total = 0
    for start, stop in ranges:  # several times as quick as `sum`, and large meshes count a lot
        total += stop - start
    return total


def intersect(a: Ranges, b: Ranges) -> Ranges:
    common, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        start, stop = max(a[i][0], b[j][0]), min(a[i][1], b[j][1])
        if start < stop:
            common.append((start, stop))
        if a[i][1] < b[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


def subtract(a: Ranges, b: Ranges) -> Ranges:
    if not a:
        return a
    edges = [0, *(edge for pair in b for edge in pair), a[-1][1]]
    return intersect(a, union(zip(edges[::2], edges[1::2], strict=True)))


def shift(ranges: Ranges, by: int) -> Ranges:
    return tuple((start + by, stop + by) for start, stop in ranges)


def refine(ranges: Ranges, extent: int, scale: int, repeat: int) -> Ranges:
    """The same set in units `scale` times smaller, over `repeat` periods of `extent`."""
    return union(
        ((period * extent + start) * scale, (period * extent + stop) * scale)
        for period in range(repeat)
        for start, stop in ranges
    )


def positions(wanted: Ranges, held: Ranges) -> Ranges:
    """Where the indices `wanted` lie in a buffer that stores `held` in ascending order."""
    found: list[tuple[int, int]] = []
    offset = 0
    for start, stop in held:
        found += shift(intersect(wanted, ((start, stop),)), offset - start)
        offset += stop - start
    return union(found)


def select(held: Ranges, places: Ranges) -> Ranges:
    """The indices at `places` in a buffer that stores `held`: the inverse of `positions`."""
    found: list[tuple[int, int]] = []
    offset = 0
    for start, stop in held:
        found += intersect(shift(places, start - offset), ((start, stop),))
        offset += stop - start
    return union(found)


def chunk(extent: int, parts: int, part: int) -> Ranges:
    """A range of `torch.chunk`, or an empty one for a part that it leaves out."""
    step = -(-extent // parts)
    return ((part * step, min(extent, (part + 1) * step)),) if part * step < extent else ()


def chunks(extent: int, parts: int) -> tuple[Ranges, ...]:
    return tuple(chunk(extent, parts, part) for part in range(parts))


def factorize(ranges: Ranges, inner: int) -> tuple[Ranges, Ranges] | None:
    """The quotients and remainders of the set by `inner`, if it is exactly their product."""
    quotients = union((start // inner, -(-stop // inner)) for start, stop in ranges)
    pieces = []
    for start, stop in ranges:
        first, length = start % inner, stop - start
        pieces += [(first, min(inner, first + length)), (0, min(inner, first + length - inner))]
    remainders = union(pieces)
    return (quotients, remainders) if count(quotients) * count(remainders) == count(ranges) else None


def volume(box: Box) -> int:
    return math.prod(map(count, box))


def overlap(a: Box, b: Box) -> Box:
    return tuple(intersect(x, y) for x, y in zip(a, b, strict=True))


def are_disjoint(boxes: Sequence[Box]) -> bool:
    """Boxes that lie apart along one dimension, as most do, are not compared pair by pair."""
    for column in zip(*boxes, strict=True):
        if sum(map(count, column)) == count(union(pair for ranges in column for pair in ranges)):
            return True
    return not any(volume(overlap(a, b)) for a, b in itertools.combinations(boxes, 2))


def outside(a: Box, b: Box) -> list[Box]:
    """Disjoint boxes that together hold what is in `a` and not in `b`."""
    common = overlap(a, b)
    if not volume(common):
        return [a] if volume(a) else []
    slabs = ((*common[:i], subtract(a[i], b[i]), *a[i + 1 :]) for i in range(len(a)))
    return [slab for slab in slabs if volume(slab)]
