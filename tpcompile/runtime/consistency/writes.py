"""Counts the writes to sharded weights. Most send nothing, so one made alone shows only in the count."""

from collections.abc import Iterable


class WriteCount:
    """Shared by all weights on one set of ranks."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


_COUNTS: dict[frozenset[int], WriteCount] = {}


def write_count_for(ranks: Iterable[int]) -> WriteCount:
    return _COUNTS.setdefault(frozenset(ranks), WriteCount())


def writes_among(ranks: frozenset[int]) -> int:
    """Those that all of `ranks` should have made."""
    total = 0
    for owners, each in _COUNTS.items():
        if ranks <= owners:
            total += each.count
    return total
