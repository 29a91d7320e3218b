"""What the compiler did with each graph."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

FORMAT_VERSION = 1
Phase: TypeAlias = Literal["forward", "backward"]


@dataclass(frozen=True)
class Collective:
    """`bytes` is the larger of this rank's input and output, at the sizes that the graph was traced with."""

    kind: str
    phase: Phase
    bytes: int
    axis: str
    source: str
    cause: str
    transport: str = "process_group"  # or "peer"


@dataclass(frozen=True)
class Kernel:
    name: str
    phase: Phase
    source: str


@dataclass(frozen=True)
class Note:
    """An op that fell back, a fusion or overlap that was not made, or work or traffic that is wasted."""

    name: str
    reason: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}" + (f" ({self.source})" if self.source else "")


@dataclass
class Report:
    collectives: list[Collective] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Note] = field(default_factory=list)
    declined: list[Note] = field(default_factory=list)
    pass_seconds: dict[str, float] = field(default_factory=dict)
    repeated_work: list[Note] = field(default_factory=list)  # products that several ranks compute alike
    moved_weights: list[Note] = field(default_factory=list)  # other than as `fully_shard` asks

    def to_json(self) -> str:
        return Reports([self]).to_json()

    def __str__(self) -> str:
        sections = {
            "collectives": [
                f"{c.phase} {c.kind} over {c.axis} by {c.transport}, {c.bytes:,} B ({c.source})"
                for c in self.collectives
            ],
            "kernels": [kernel.name for kernel in self.kernels],
            "fallbacks": list(map(str, self.fallbacks)),
            "declined": list(map(str, self.declined)),
        }
        waste = {"repeated work": self.repeated_work, "moved weights": self.moved_weights}
        sections |= {title: list(map(str, notes)) for title, notes in waste.items() if notes}
        return "\n".join(_section(title, lines) for title, lines in sections.items())


def _section(title: str, lines: Iterable[str]) -> str:
    folded = [f"\n  {count} x {line}" for line, count in Counter(lines).items()]
    return f"{title}:" + ("".join(folded) or " none")


class Reports(list[Report]):
    def to_json(self) -> str:
        document: dict[str, Any] = {"version": FORMAT_VERSION, "graphs": [asdict(report) for report in self]}
        return json.dumps(document, indent=2)


_compiled: dict[object, Report] = {}


def reports() -> Reports:
    """One report for each graph that this process compiled, oldest first."""
    return Reports(_compiled.values())


def publish(report: Report, key: object) -> None:
    """It takes the place of an earlier report with the same key."""
    _compiled[key] = report
