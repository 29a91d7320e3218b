"""The cost model of propagation.

Costs are integers in units of one byte read or written on a device. They are the same on every rank
and at every dynamic length, because ranks that chose differently would hang. They are also nearly
free of scale, so that a small test model is sharded as its full-size version is.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from tpcompile.layout import Axis, Layout, Step, plan_reshard
from tpcompile.layout.sizes import nominal
from tpcompile.rules import Rule, Strategy

LINK = 512  # a byte sent. Far above the true ratio: element-wise ops fuse, and collectives do not.
SYNC = 0.25  # each collective also costs this share of its tensor, so one beats two of half the size
LATENCY = 64 * LINK
FLOPS_PER_BYTE_SENT = 2048
ANCHOR = 1000  # moving a weight, its gradient or a cache is the last resort
DISCOUNT = 32  # but along a data axis it is the first: a real batch is far larger than a test's


class ReshardCost(NamedTuple):
    """What it costs to move one value."""

    itemsize: int
    anchored: frozenset[Axis] = frozenset()
    scattered: frozenset[Axis] = frozenset()  # the axes that should split its tokens once it is summed
    starts_scatter: bool = False
    discounted: frozenset[Axis] = frozenset()

    def move(self, source: Layout, target: Layout) -> int:
        return 0 if source is target else _move(self, source, target)


@lru_cache(maxsize=65536)
def _move(reshard_cost: ReshardCost, source: Layout, target: Layout) -> int:
    return sum(_step(reshard_cost, step) for step in plan_reshard(source, target))


def _step(reshard_cost: ReshardCost, step: Step) -> int:
    size = step.source.nominal_elements * reshard_cost.itemsize
    if not step.communicates:
        return 2 + (round(size * step.source.largest_share) if step.kind == "keep_once" else 0)
    assert step.axis is not None
    in_group = step.source.gathered(step.axis).largest_share
    cost = round(LINK * size * (step.traffic + SYNC * in_group)) + LATENCY
    if step.axis in reshard_cost.discounted:
        return cost // DISCOUNT
    if step.axis in reshard_cost.anchored:
        return cost * ANCHOR
    # Dearer than a scatter and a gather, even when a single token makes those lopsided.
    unwanted = step.kind == "all_reduce" and step.axis in reshard_cost.scattered
    return cost * (step.axis.size + 1) if unwanted else cost


@lru_cache(maxsize=65536)
def cheapest_routes(
    reshard_cost: ReshardCost, start: Layout, wanted: tuple[Layout, ...]
) -> tuple[int, dict[Layout, Step]]:
    """The cost of having a value in all the `wanted` layouts, and the last step to each.

    Each is tried as the first stop, from which the rest are reached greedily.
    """
    goals = [layout for layout in wanted if layout != start]
    routes: list[tuple[int, dict[Layout, Step]]] = []
    for first in goals:
        total, steps = 0, dict[Layout, Step]()
        edges = [(start, first)]
        while edges:
            for step in plan_reshard(*min(edges, key=lambda edge: reshard_cost.move(*edge))):
                if step.target != start and step.target not in steps:
                    steps[step.target] = step
                    total += _step(reshard_cost, step)
            edges = [(have, goal) for goal in goals if goal not in steps for have in (start, *steps)]
        routes.append((total, steps))
    return min(routes, key=lambda route: route[0], default=(0, {}))


@lru_cache(maxsize=65536)
def compute_cost(rule: Rule, strategy: Strategy, itemsizes: tuple[int, ...]) -> int:
    """The work of the fullest rank. Carrying terms costs 1, so that a tie reduces them early."""
    layouts = (*strategy.operands, *strategy.results)
    carried = sum(len(layout.partial) for layout in strategy.operands)
    if rule.is_view:
        return carried
    sizes = [layout.nominal_elements * itemsize for layout, itemsize in zip(layouts, itemsizes, strict=True)]
    cost = sum(size * layout.largest_share for size, layout in zip(sizes, layouts, strict=True))
    if rule.is_contraction:
        flops = 2 * math.prod(map(nominal, rule.sizes))
        # At a real model's width a product takes longer than sending its operands would.
        cost += LINK * max(flops / FLOPS_PER_BYTE_SENT, 2 * sum(sizes)) * strategy.factors.largest_share
    return round(cost) + carried
