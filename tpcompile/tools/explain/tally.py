"""Adds up a step's graphs, and carries the sums of a shortened model on to its full depth."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple, TypeVar

from tpcompile.api.plan import with_stars
from tpcompile.api.report import Collective, Report
from tpcompile.compiler.lowering.bucket import BUCKET_BYTES
from tpcompile.tools.recording import Recording

from .dry_run import Graph
from .memory import Use, in_sequence, use_of
from .transfers import Transfer

Entry = TypeVar("Entry", bound=Hashable)
Pool = tuple[str, str, str] | None
_BUCKET = re.compile(r", in a bucket with (\d+) more")


class Time(NamedTuple):
    """Estimates, in seconds. `exposed` is the part of `communication` that adds to `compute`."""

    step: float
    compute: float
    communication: float
    exposed: float


class Tally(NamedTuple):
    reports: list[Report]
    calls: list[int]  # how often a step runs each report's graph
    transfers: Counter[Transfer]
    use: Use
    # `("compute", module)`, and `("communication", axis)` with its `("exposed", axis)` part
    seconds: Counter[tuple[str, str]]

    @property
    def time(self) -> Time:
        compute, communication, exposed = (
            sum(seconds for (each, _), seconds in self.seconds.items() if each == kind)
            for kind in Time._fields[1:]
        )
        return Time(compute + exposed, compute, communication, exposed)


def tally_of(calls: Sequence[Graph], fuses: bool) -> Tally:
    counts = Counter(calls)
    uses = {graph: use_of(graph.halves, graph.parameters, fuses, graph is not calls[0]) for graph in counts}
    seconds: Counter[tuple[str, str]] = Counter()
    for graph, count in counts.items():
        for key, each in _seconds(graph.recording):
            seconds[key] += each * count  # type: ignore[assignment]
    transfers = Counter(x._replace(name=with_stars(x.name)) for graph in calls for x in graph.transfers)
    use = in_sequence([uses[graph] for graph in calls])
    return Tally([graph.report for graph in counts], list(counts.values()), transfers, use, seconds)


def _seconds(recording: Recording) -> Iterator[tuple[tuple[str, str], float]]:
    for phase, spans in recording.timelines.items():
        stage = recording.stage(f"overlap_{phase}")
        nodes = {node.name: node for node in stage.nodes} if stage else {}
        axes = {span.node: span.axis for span in spans if span.kind == "communication"}
        for span in spans:
            node, seconds = nodes[span.node], span.end - span.start
            if span.kind == "communication":
                yield ("communication", span.axis), seconds
            elif span.kind == "wait":
                yield ("exposed", axes.get(node.name) or axes[node.inputs[0]]), seconds
            else:
                yield ("compute", with_stars(node.module)), seconds


def extended(short: Tally, longer: Tally, times: int) -> Tally | None:
    """`short` with what `longer` adds to it, `times` over. None if `longer` does more than add."""
    if len(short.reports) != len(longer.reports):
        return None
    reports = [_report(a, b, times) for a, b in zip(short.reports, longer.reports, strict=True)]
    if None in reports:
        return None
    return Tally(
        list(filter(None, reports)),
        [_grown_to(a, b, times) for a, b in zip(short.calls, longer.calls, strict=True)],
        _scaled(short.transfers, longer.transfers, times),
        Use(*(_grown_to(a, b, times) for a, b in zip(short.use, longer.use, strict=True))),
        _scaled(short.seconds, longer.seconds, times),
    )


def _report(a: Report, b: Report, times: int) -> Report | None:
    before, after = ([replace(each, cause=starred(each.cause)) for each in x.collectives] for x in (a, b))
    changed = {_pool(each) for each in Counter(before) - Counter(after)}
    if None in changed or not changed <= set(map(_pool, after)):
        return None
    # The reason for not cutting the tokens into parts quotes the time of the graph.
    fewer, more = ([note for note in x.declined if note.name != "overlap"] for x in (a, b))
    timed = [
        replace(x, reason=f"at the depth compiled, {x.reason}") for x in b.declined if x.name == "overlap"
    ]
    return replace(
        b,
        collectives=_collectives(before, after, changed, times),
        kernels=_repeated(a.kernels, b.kernels, times),
        fallbacks=_repeated(a.fallbacks, b.fallbacks, times),
        declined=_repeated(fewer, more, times) + timed,
    )


def _grown_to(short: int, longer: int, times: int) -> int:
    return max(longer, short + times * (longer - short))


def _scaled(a: Counter[Entry], b: Counter[Entry], times: int) -> Counter[Entry]:
    return Counter({key: _grown_to(a[key], b[key], times) for key in b})


def _repeated(a: list[Entry], b: list[Entry], times: int) -> list[Entry]:
    """`b`, in which each run of entries that `a` lacks stands `times` times."""
    lacking, entries, run = Counter(b) - Counter(a), [], []
    for entry in reversed(b):
        if lacking[entry]:
            lacking[entry] -= 1
            run.append(entry)
        else:
            entries += [*run * times, entry]
            run = []
    return (entries + run * times)[::-1]


def _collectives(
    a: list[Collective], b: list[Collective], changed: set[Pool], times: int
) -> list[Collective]:
    """Buckets that layers share have `changed`. They grow, and are cut into equal ones."""
    fewer, more = ([each for each in side if _pool(each) not in changed] for side in (a, b))
    entries = _repeated(fewer, more, times)
    for pool in sorted(changed, key=str):
        before, after = ([each for each in side if _pool(each) == pool] for side in (a, b))
        pairs = [([x], [y]) for x, y in zip(before, after, strict=False)]
        for x, y in pairs if len(before) == len(after) else [(before, after)]:
            entries += _buckets(x, y, times)
    return sorted(entries, key=lambda each: each.phase != "forward")


def _buckets(a: list[Collective], b: list[Collective], times: int) -> list[Collective]:
    size, members = (
        _grown_to(sum(map(measure, a)), sum(map(measure, b)), times)
        for measure in (attrgetter("bytes"), _members)
    )
    count = max(len(b), -(-size // BUCKET_BYTES))
    cause = _BUCKET.sub(f", in a bucket with {members // count - 1} more", b[-1].cause)
    return [replace(b[-1], bytes=(size + i) // count, cause=cause) for i in range(count)]


def _pool(collective: Collective) -> Pool:
    return (collective.phase, collective.kind, collective.axis) if _BUCKET.search(collective.cause) else None


def _members(collective: Collective) -> int:
    return 1 + int(_BUCKET.findall(collective.cause)[0])


def starred(cause: str) -> str:
    return re.sub(r"(?<= in )\S+(?= is )", lambda module: with_stars(module[0]), cause)
