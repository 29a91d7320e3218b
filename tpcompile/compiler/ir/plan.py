"""A graph's collectives as data: the plan that lowering follows, and the schedule that ranks compare."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tpcompile.api.report import Collective, Phase
from tpcompile.compat import collectives
from tpcompile.experts.routing import ALL_TO_ALL_ROWS
from tpcompile.layout import Axis, Size
from tpcompile.runtime.consistency.facts import HOLE, Fact
from tpcompile.runtime.mesh import MeshAxis

COLLECTIVE_KINDS: dict[object, str] = {
    collectives.all_reduce.default: "all_reduce",
    collectives.reduce_scatter_tensor.default: "reduce_scatter",
    collectives.all_gather_into_tensor.default: "all_gather",
    collectives.all_to_all_single.default: "all_to_all",
    ALL_TO_ALL_ROWS: "all_to_all",
}
_LOSS_GATHER = "the loss makes its gradients in forward, so each chunk of tokens needs all ranks' log-sum-exp"


@dataclass
class PlannedCollective:
    """`localize` makes it. Each field from `carrier` on is decided by one later pass."""

    number: int  # all ranks start the collectives in this order
    kind: str
    phase: Phase
    axis: Axis
    group: str  # the name of the process group
    bytes: int  # the larger of this rank's input and output, at the traced sizes
    source: str
    cause: str
    parts: int  # into how many parts the tokens are cut here
    is_weight: bool = False  # it gathers weights, or sums their gradients, along a data axis
    is_routed: bool = False  # it takes tokens to experts or back, and `bytes` is what even routing would send
    carrier: str | None = None  # the family of kernels that it runs in: ours, or PyTorch's symmetric ones
    loss_gathers: tuple[int, ...] | None = None  # the bytes of the all-gathers in a loss kernel before it
    is_native: bool = False  # it runs on the CPU's shared-memory transport
    is_widened: bool = False  # the process group adds its 16-bit values in fp32

    def reported(self) -> Collective:
        size = 2 * self.bytes if self.is_widened else self.bytes
        transport = "peer" if self.carrier or self.is_native else "process_group"
        return Collective(self.kind, self.phase, size, self.axis.name, self.source, self.cause, transport)

    def reported_gathers(self) -> list[Collective]:
        gather = Collective("all_gather", self.phase, 0, self.axis.name, self.source, _LOSS_GATHER)
        return [replace(gather, bytes=size) for size in self.loss_gathers or ()]


@dataclass
class CollectivePlan:
    collectives: list[PlannedCollective] = field(default_factory=list)  # by number
    foreign: list[Collective] = field(default_factory=list)  # the model's own, which run as written

    def reported(self) -> list[Collective]:
        """The planned ones come first, so that their numbers are their indices."""
        gathers = [gather for each in self.collectives for gather in each.reported_gathers()]
        return [*(each.reported() for each in self.collectives), *gathers, *self.foreign]

    def protocols(self, group: str) -> dict[int, str]:
        """By number, how the collectives of `group` are carried where the ranks had a choice."""
        found = {}
        for each in self.collectives:
            ways = [f"carried by {each.carrier}"] if each.carrier else []
            ways += ["preceded by the gathers of a loss"] if each.loss_gathers is not None else []
            if ways and each.group == group:
                found[each.number] = " and ".join(ways)
        return found

    def uses_kernels(self, axis: Axis | None = None) -> bool:
        return any(each.carrier for each in self.collectives if axis in (None, each.axis))


class AssumedPeerAccess(NamedTuple):
    """The ways in which a graph uses a group's peer memory, which may not have been set up yet."""

    group: str
    device_type: str
    native: bool
    kernels: bool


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
