"""What all ranks must have alike in a graph's collectives. The ranks compare it before each call."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tpcompile.layout import Size
from tpcompile.runtime.consistency.facts import HOLE, Fact
from tpcompile.runtime.mesh import MeshAxis


class CollectiveRecord(NamedTuple):
    """A collective, in terms that depend neither on the rank nor on which sizes are dynamic."""

    axis: MeshAxis
    text: str  # with a hole for each of `sizes`
    sizes: tuple[Size, ...]
    note: str  # shown after a mismatch, and not compared
    lineages: tuple[int, ...] = ()  # checksums of the ops that made the values it sends


@dataclass(frozen=True)
class CollectiveSchedule:
    records: list[CollectiveRecord] = field(default_factory=list)
    is_adopted: bool = False
    # The names of the nodes in Dynamo's graph from which split values are computed. Other code may differ.
    origins: frozenset[str] = frozenset()
    has_own_collectives: bool = False  # so the model may give its ranks different data on purpose

    def facts(self, group: str) -> Iterator[Fact]:
        """The axes of an adopted graph need not form a grid, so each knows only its own collectives."""
        records = (each for each in self.records if not self.is_adopted or each.axis.group.name == group)
        for number, each in enumerate(records, 1):
            yield Fact("the collectives", f"collective {number}", each.text, each.sizes, note=each.note)
            if each.lineages:
                subject, text = f"what collective {number} sends", f"the value with the checksum {HOLE}"
                checksum = zlib.crc32(repr(each.lineages).encode())
                yield Fact("the transports", subject, text, (checksum,), note=each.note)
