"""The one algorithm behind every rule: from layouts to splits of the factors, and back.

A *factor* is one label of a rule, such as m, k or n in a product. `choices_for` lifts the layout of one
operand or result to splits of the factors. `realize` projects those onto all operands and results.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tpcompile.layout import Axis, Digit, Inexpressible, Layout, Reduction, Split, coordinates
from tpcompile.layout import ranges as sets
from tpcompile.layout.sizes import divide, exact

from .rule import Dim, Port, Rule

_NO_FACTORS = Layout(())


@dataclass(frozen=True)
class Strategy:
    """A way to run an op: the layouts that it reads and writes, and how its factors are split."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    factors: Layout = _NO_FACTORS


class Choice(NamedTuple):
    """What some mesh axes do in an op: split factors, or let the `carried` operands stay partial sums."""

    axes: tuple[Axis, ...]
    splits: tuple[Split, ...] = ()
    carried: tuple[int, ...] = ()


@lru_cache(maxsize=65536)
def choices_for(rule: Rule, port_number: int, layout: Layout) -> tuple[Choice, ...]:
    """Choices under which a port (operands first, then results) has `layout`, or comes near it."""
    port = (*rule.operands, *rule.results)[port_number]
    if port.dims is None:
        return ()
    found: list[Choice] = []
    for axes in dict.fromkeys([*(split.axes for split in layout.splits), *((a,) for a in layout.partial)]):
        options = [_lift(rule, port.dims[split.dim], split) for split in layout.splits if split.axes == axes]
        for parts in itertools.product(*options):
            splits = tuple(split for part in parts for split in part if split.dim not in rule.whole)
            if splits:
                found.append(Choice(axes, splits))
            if axes[0] in layout.partial and layout.reduction == "sum":
                is_result = port_number >= len(rule.operands)
                found += [
                    Choice(axes, splits, group) for group in rule.linear if is_result or port_number in group
                ]
    return tuple(dict.fromkeys(found))


def packed_choices(rule: Rule, layouts: Mapping[int, Layout]) -> list[Choice]:
    """Choices under which several windows of one factor each have their own layout."""
    ports = (*rule.operands, *rule.results)
    given: dict[tuple[int, tuple[Axis, ...]], dict[tuple[int, int], Split]] = {}
    for number, layout in layouts.items():
        for split in layout.splits:
            dims = ports[number].dims
            if dims and (window := dims[split.dim].window) and dims[split.dim].factors[0] not in rule.whole:
                given.setdefault((dims[split.dim].factors[0], split.axes), {})[window] = split
    return [Choice(axes, (_packed(rule, factor, splits),)) for (factor, axes), splits in given.items()]


def strategies(
    rule: Rule, choices: Iterable[Choice], required: tuple[Choice, ...] = ()
) -> Iterator[Strategy]:
    """Every valid way to combine choices that use different axes, choosing none included.

    The axes of `required` do just what it says. Other axes may split their shares further.
    """
    taken = {axis for choice in required for axis in choice.axes}
    combinations: list[tuple[Choice, ...]] = [()]
    free = (choice for choice in dict.fromkeys(choices) if not taken.issuperset(choice.axes))
    for choice in sorted(free, key=lambda choice: choice.axes):
        combinations += [
            (*chosen, choice)
            for chosen in combinations
            if not any(axis in other.axes for other in chosen for axis in choice.axes)
        ]
    return filter(None, (_realize_with(rule, chosen, required) for chosen in combinations))


def _realize_with(rule: Rule, chosen: tuple[Choice, ...], required: tuple[Choice, ...]) -> Strategy | None:
    used = {axis for choice in chosen for axis in choice.axes}
    missing = tuple(choice for choice in required if used.isdisjoint(choice.axes))
    strategy = realize(rule, (*missing, *chosen))
    if strategy is None or missing == required:
        return strategy
    with contextlib.suppress(Inexpressible):
        others = sorted(used.difference(*(choice.axes for choice in required)))
        wanted = Layout.of(rule.sizes, (split for choice in required for split in choice.splits))
        if functools.reduce(Layout.gathered, others, strategy.factors) == wanted:
            return strategy
    return None


@lru_cache(maxsize=65536)
def realize(rule: Rule, choices: tuple[Choice, ...]) -> Strategy | None:
    """The layouts that follow from `choices`, or None if running the op on those would be wrong.

    For `mk, kn -> mn` on the axis tp:

    - Splitting n splits the second operand and the result by columns. The first operand is replicated.
    - Splitting k splits both operands. The result lacks k, so it is a partial sum. If the ranks' ranges of k
      overlapped, some products would count twice, and the answer is None.
    - Carrying operand 0 leaves it a partial sum, which makes the result one. The second is replicated.
    """
    with contextlib.suppress(Inexpressible):
        factors = Layout.of(rule.sizes, (split for choice in choices for split in choice.splits))
        carried = {choice.axes[0]: choice.carried for choice in choices if choice.carried}
        reduced = [_reduced_axes(factors, port) for port in rule.results]
        partial: list[set[Axis]] = [set() for _ in rule.operands]
        for axis, group in carried.items():
            for i in group:
                partial[i].add(axis)
        for axes in reduced:
            if not _counts_once(factors, axes - carried.keys()):
                return None
            if rule.addend is not None:
                partial[rule.addend] |= axes
        for i, (port, axes) in enumerate(zip(rule.operands, partial, strict=True)):
            # A partial operand must have every factor that its axis splits. Otherwise each part of the
            # result would see one rank's partial sum, and miss the others.
            kept = port.factors | (rule.reduced if i == rule.addend else frozenset())
            if any(split.dim not in kept for axis in axes for split in factors.splits_on(axis)):
                return None
        return Strategy(
            tuple(_project(factors, port, axes) for port, axes in zip(rule.operands, partial, strict=True)),
            tuple(
                _project(factors, port, axes | carried.keys(), rule.reduction)
                for port, axes in zip(rule.results, reduced, strict=True)
            ),
            factors,
        )
    return None


def _reduced_axes(factors: Layout, port: Port) -> set[Axis]:
    if port.dims is None:
        return set()
    return {axis for split in factors.splits if split.dim not in port.factors for axis in split.axes}


def _counts_once(factors: Layout, axes: set[Axis]) -> bool:
    """Whether the ranks along `axes` divide the work with nothing done twice."""
    splits = [split for split in factors.splits if axes & set(split.axes)]
    done = sum(sets.volume(tuple(s.owned(rank) for s in splits)) for rank in coordinates(sorted(axes)))
    return done == sets.volume(tuple(sets.whole(split.digit.extent) for split in splits))


def _project(factors: Layout, port: Port, partial: Iterable[Axis], reduction: Reduction = "sum") -> Layout:
    if port.dims is None:
        return Layout(port.shape)
    splits = []
    for number, dim in enumerate(port.dims):
        for factor, stride in dim.strides(factors.shape):
            for split in (split for split in factors.splits if split.dim == factor):
                if dim.window:
                    start, stop = dim.window
                    flat = split.onto(Digit(1, factors.shape[factor])).ranges
                    inside = tuple(sets.shift(sets.intersect(owned, (dim.window,)), -start) for owned in flat)
                    splits.append(Split(number, Digit(1, stop - start), split.axes, inside))
                else:
                    splits.append(split.moved(number, split.digit.block * stride))
    return Layout.of(port.shape, splits, partial, reduction)


def _lift(rule: Rule, dim: Dim, split: Split) -> list[tuple[Split, ...]]:
    """`split` on the factors of `dim` or, failing that, an even split of each factor in turn."""
    if not dim.factors:
        return [()]
    if dim.window:
        return [() if dim.factors[0] in rule.whole else (_packed(rule, dim.factors[0], {dim.window: split}),)]
    with contextlib.suppress(Inexpressible):
        return [tuple(_onto_factors(rule, dim, split))]
    usable = [factor for factor in dim.factors if factor not in rule.whole and rule.sizes[factor] != 1]
    return [(Split.chunked(factor, rule.sizes[factor], split.axes),) for factor in usable] or [()]


def _onto_factors(rule: Rule, dim: Dim, split: Split) -> Iterator[Split]:
    if split.is_trivial:
        return
    if split.digit == Digit(1, 1):
        # Each rank owns all or nothing, which any factor can express. Prefer one of size 1, as it was split.
        yield replace(split, dim=min(reversed(dim.factors), key=lambda factor: rule.sizes[factor] != 1))
        return
    for factor, stride in dim.strides(rule.sizes):
        if rule.sizes[factor] == 1 or divide(stride, split.digit.period) is not None:
            continue
        if divide(split.digit.block, stride) is not None:
            yield split.moved(factor, exact(split.digit.block, stride))
            return
        outer, inner = split.factorized(stride)
        if not outer.is_trivial:
            yield outer.moved(factor, exact(outer.digit.block, stride))
        yield from _onto_factors(rule, dim, inner)
        return


def _packed(rule: Rule, factor: int, given: Mapping[tuple[int, int], Split]) -> Split:
    """A split of a factor whose windows are split separately, as q, k and v are in a fused QKV.

    A window that `given` lacks is split in the same proportions as the first that it has, or else evenly.
    """
    size = rule.sizes[factor]
    windows = [
        d.window for p in (*rule.operands, *rule.results) for d in p.dims or () if d.factors == (factor,)
    ]
    edges = sorted({0, size, *(edge for window in windows if window for edge in window)})
    model = next(iter(given.values()))
    owned: list[list[tuple[int, int]]] = [[] for _ in model.ranges]
    for start, stop in itertools.pairwise(edges):
        length, part = stop - start, given.get((start, stop))
        if part is None and length % model.digit.extent == 0:
            part = model.moved(0, length // model.digit.extent)
        part = (part or Split.chunked(0, length, model.axes)).onto(Digit(1, length))
        for mine, ranges in zip(owned, part.ranges, strict=True):
            mine += sets.shift(ranges, start)
    return Split(factor, Digit(1, size), model.axes, tuple(map(sets.union, owned)))
