"""Counts the writes to sharded weights."""

from collections.abc import Iterable

from tpcompile.runtime.context import PROCESS, WriteCount, writes_among

__all__ = ["WriteCount", "write_count_for", "writes_among"]


def write_count_for(ranks: Iterable[int]) -> WriteCount:
    return PROCESS.write_counts.setdefault(frozenset(ranks), WriteCount())
