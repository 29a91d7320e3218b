"""Estimates a deep model's totals from two compiles of it with fewer layers.

The two differ by one period of layers, so their difference is what each further period adds. Say a model of
80 equal layers has 14 collectives at depth 3 and 18 at depth 4. At depth 3, 77 layers are missing, so it has
14 + 77 * (18 - 14) = 322. Lists grow in the same way: with `times=3`, `[a, x, z]` and `[a, x, x, z]` give
`[a, x, x, x, x, z]`.

A bucket that layers share does not repeat, but grows. Its bytes are extrapolated, and then divided evenly
among as many buckets as they need. So the total is exact, and the count may be a little low.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tpcompile.api.plan import with_stars
from tpcompile.api.report import Collective, Note, Report
from tpcompile.compiler.lowering.bucket import BUCKET_BYTES

from .memory import Use
from .totals import StepTotals

Entry = TypeVar("Entry", bound=Hashable)
_BUCKET = re.compile(r", in a bucket with (\d+) more")
BUCKETS_AT_ONCE = 2  # that a deeper model may add to a peak: one in use, and one on its way


class _Sent(NamedTuple):
    collective: Collective  # without layer numbers
    limit: int  # the size of a full bucket of its like, or 0 if it shares none

    @property
    def stream(self) -> tuple[str, str, str, int]:
        """Those that have it in common may share a bucket."""
        return self.collective.phase, self.collective.kind, self.collective.axis, self.limit


def extrapolate(short: StepTotals, longer: StepTotals, times: int) -> StepTotals | None:
    """`short + times * (longer - short)`. None if `longer` does not only add to `short`."""
    if len(short.reports) != len(longer.reports):
        return None
    sides = (zip(each.reports, each.weight_limits, strict=True) for each in (short, longer))
    reports = [
        _report(a[0], b[0], _collectives(_sent(*a), _sent(*b), times), times)
        for a, b in zip(*sides, strict=True)
    ]
    limit = max((x for limits in longer.weight_limits for x in limits.values()), default=0)
    if None in reports:
        return None
    return StepTotals(
        list(filter(None, reports)),
        [_linear(a, b, times) for a, b in zip(short.calls, longer.calls, strict=True)],
        _scaled(short.transfers, longer.transfers, times),
        _use(short.use, longer.use, times, limit),
        _scaled(short.seconds, longer.seconds, times),
        [],  # the collectives have lost their numbers
    )


def _use(a: Use, b: Use, times: int, limit: int) -> Use:
    """Buckets of weights make a peak grow only until they are full, at `limit` bytes each."""
    linear = Use(*(_linear(x, y, times) for x, y in zip(a, b, strict=True)))
    if not limit:
        return linear
    more = Use(*(x - y for x, y in zip(linear, b, strict=True)))

    def bounded(field: str, least: int, perhaps: int = 0) -> int:
        return getattr(b, field) + min(
            max(getattr(more, field), least), least + perhaps + BUCKETS_AT_ONCE * limit
        )

    return linear._replace(
        forward_peak=bounded("forward_peak", more.saved, more.returned),
        early_peak=bounded("early_peak", more.saved),
        late_peak=bounded("late_peak", more.gradients),
        gathered=b.gathered + min(more.gathered, limit),
    )


def _report(a: Report, b: Report, collectives: list[Collective] | None, times: int) -> Report | None:
    if collectives is None:
        return None
    # The note on overlap quotes the graph's time, so it differs with the depth and must not be repeated.
    fewer, more = ([note for note in x.declined if note.name != "overlap"] for x in (a, b))
    timed = [
        replace(x, reason=f"at the depth compiled, {x.reason}") for x in b.declined if x.name == "overlap"
    ]
    return replace(
        b,
        collectives=collectives,
        kernels=_repeated(a.kernels, b.kernels, times),
        fallbacks=_repeated(a.fallbacks, b.fallbacks, times),
        repeated_work=_repeated(in_any_layer(a.repeated_work), in_any_layer(b.repeated_work), times),
        moved_weights=_repeated(in_any_layer(a.moved_weights), in_any_layer(b.moved_weights), times),
        declined=_repeated(fewer, more, times) + timed,
    )


def in_any_layer(notes: list[Note]) -> list[Note]:
    return [Note(with_stars(x.name), without_layer_numbers(x.reason), x.source) for x in notes]


def _linear(short: int, longer: int, times: int) -> int:
    return max(longer, short + times * (longer - short))


def _scaled(a: Counter[Entry], b: Counter[Entry], times: int) -> Counter[Entry]:
    return Counter({key: _linear(a[key], b[key], times) for key in b})


def _repeated(a: list[Entry], b: list[Entry], times: int) -> list[Entry]:
    """`b`, with each run of entries that `a` lacks repeated `times` times."""
    added, entries, run = Counter(b) - Counter(a), [], []
    for entry in reversed(b):
        if added[entry]:
            added[entry] -= 1
            run.append(entry)
        else:
            entries += [*run * times, entry]
            run = []
    return (entries + run * times)[::-1]


def _sent(report: Report, weight_limits: Mapping[int, int]) -> list[_Sent]:
    return [
        _Sent(
            replace(each, cause=without_layer_numbers(each.cause)),
            weight_limits.get(number, BUCKET_BYTES if _members(each) > 1 else 0),
        )
        for number, each in enumerate(report.collectives)
    ]


def _collectives(a: list[_Sent], b: list[_Sent], times: int) -> list[Collective] | None:
    """What `a` has and `b` lacks must be buckets that have grown. All other collectives repeat."""
    gone, new, buckets = _without(a, b), _without(b, a), []
    for stream in sorted({each.stream for each in gone}):
        before, after = ([each for each in side if each.stream == stream] for side in (gone, new))
        # One that `a` has too, or that is too large for a bucket, belongs to the new layers alone.
        shared = [each for each in after if each not in a and each.collective.bytes <= each.limit]
        after = shared if _bytes(shared) >= _bytes(before) else after
        if not before[0].limit or not after or _bytes(after) < _bytes(before):
            return None
        pairs = [([x], [y]) for x, y in zip(before, after, strict=False)]
        is_paired = len(before) == len(after) and all(_bytes(x) <= _bytes(y) for x, y in pairs)
        for x, y in pairs if is_paired else [(before, after)]:
            buckets += _buckets(x, y, times)
        b = _without(b, after)
    entries = [each.collective for each in _repeated(_without(a, gone), b, times)]
    return sorted(entries + buckets, key=lambda each: each.phase != "forward")


def _without(entries: list[Entry], others: list[Entry]) -> list[Entry]:
    left, kept = Counter(others), []
    for entry in entries:
        left[entry] -= 1
        if left[entry] < 0:
            kept.append(entry)
    return kept


def _buckets(a: list[_Sent], b: list[_Sent], times: int) -> list[Collective]:
    size = _linear(_bytes(a), _bytes(b), times)
    before, after = (sum(_members(each.collective) for each in side) for side in (a, b))
    like, limit = max(b, key=lambda each: each.collective.bytes)
    count = len(b) + math.ceil(size / limit) - math.ceil(_bytes(b) / limit)
    others = _linear(before, after, times) // count - 1
    cause = _BUCKET.sub(f", in a bucket with {others} more" * (others > 0), like.cause)
    return [replace(like, bytes=(size + i) // count, cause=cause) for i in range(count)]


def _bytes(entries: list[_Sent]) -> int:
    return sum(each.collective.bytes for each in entries)


def _members(collective: Collective) -> int:
    return 1 + sum(map(int, _BUCKET.findall(collective.cause)))


def without_layer_numbers(cause: str) -> str:
    return re.sub(r"(?<= in )[^\s,]+(?= is |,|$)", lambda module: with_stars(module[0]), cause)
