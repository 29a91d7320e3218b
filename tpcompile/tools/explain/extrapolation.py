"""Estimates a deep model's totals from two compiles of it with fewer layers.

The two differ by one period of layers, so their difference is what each further period adds. Say a model of
80 equal layers has 14 collectives at depth 3 and 18 at depth 4. At depth 3, 77 layers are missing, so it has
14 + 77 * (18 - 14) = 322. Lists grow in the same way: with `times=3`, `[a, x, z]` and `[a, x, x, z]` give
`[a, x, x, x, x, z]`.

Buckets do not repeat, since the layers share them and they grow. Their bytes are extrapolated, and then
divided evenly among as many buckets as they need.
"""

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import TypeVar

from tpcompile.api.plan import with_stars
from tpcompile.api.report import Collective, Report
from tpcompile.compiler.lowering.bucket import BUCKET_BYTES

from .memory import Use
from .totals import StepTotals

Entry = TypeVar("Entry", bound=Hashable)
BucketKey = tuple[str, str, str] | None  # phase, kind and axis, or None if it is not a bucket
_BUCKET = re.compile(r", in a bucket with (\d+) more")


def extrapolate(short: StepTotals, longer: StepTotals, times: int) -> StepTotals | None:
    """`short + times * (longer - short)`. None if `longer` does not only add to `short`."""
    if len(short.reports) != len(longer.reports):
        return None
    reports = [_report(a, b, times) for a, b in zip(short.reports, longer.reports, strict=True)]
    if None in reports:
        return None
    return StepTotals(
        list(filter(None, reports)),
        [_linear(a, b, times) for a, b in zip(short.calls, longer.calls, strict=True)],
        _scaled(short.transfers, longer.transfers, times),
        Use(*(_linear(a, b, times) for a, b in zip(short.use, longer.use, strict=True))),
        _scaled(short.seconds, longer.seconds, times),
    )


def _report(a: Report, b: Report, times: int) -> Report | None:
    before, after = (
        [replace(each, cause=without_layer_numbers(each.cause)) for each in x.collectives] for x in (a, b)
    )
    changed = {_bucket_key(each) for each in Counter(before) - Counter(after)}
    if None in changed or not changed <= set(map(_bucket_key, after)):
        return None
    # The note on overlap quotes the graph's time, so it differs with the depth and must not be repeated.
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


def _collectives(
    a: list[Collective], b: list[Collective], changed: set[BucketKey], times: int
) -> list[Collective]:
    """`changed` names the buckets that grew from `a` to `b`. All other collectives repeat."""
    fewer, more = ([each for each in side if _bucket_key(each) not in changed] for side in (a, b))
    entries = _repeated(fewer, more, times)
    for key in sorted(changed, key=str):
        before, after = ([each for each in side if _bucket_key(each) == key] for side in (a, b))
        pairs = [([x], [y]) for x, y in zip(before, after, strict=False)]
        for x, y in pairs if len(before) == len(after) else [(before, after)]:
            entries += _buckets(x, y, times)
    return sorted(entries, key=lambda each: each.phase != "forward")


def _buckets(a: list[Collective], b: list[Collective], times: int) -> list[Collective]:
    size = _linear(sum(x.bytes for x in a), sum(x.bytes for x in b), times)
    members = _linear(sum(map(_members, a)), sum(map(_members, b)), times)
    count = max(len(b), -(-size // BUCKET_BYTES))
    cause = _BUCKET.sub(f", in a bucket with {members // count - 1} more", b[-1].cause)
    return [replace(b[-1], bytes=(size + i) // count, cause=cause) for i in range(count)]


def _bucket_key(collective: Collective) -> BucketKey:
    return (collective.phase, collective.kind, collective.axis) if _BUCKET.search(collective.cause) else None


def _members(collective: Collective) -> int:
    return 1 + int(_BUCKET.findall(collective.cause)[0])


def without_layer_numbers(cause: str) -> str:
    return re.sub(r"(?<= in )\S+(?= is )", lambda module: with_stars(module[0]), cause)
