"""One step of propagation: an op's best strategies, given what its neighbours charge for each layout.

Everything here is interned and memoised, so equal layers cost one search between them.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from tpcompile.compiler.cost.reshard import ReshardCost, compute_cost
from tpcompile.layout import Inexpressible, Layout, Split
from tpcompile.layout.sizes import nominal
from tpcompile.rules import Rule, Strategy
from tpcompile.rules.strategy import choices_for, packed_choices, strategies

from .dataflow import Constraint

BEAM = 5
Prices: TypeAlias = tuple[tuple[Layout, int], ...]  # cheapest first, and the cheapest at 0


def _prices(offers: Iterable[tuple[Layout, int]]) -> Prices:
    best: dict[Layout, int] = {}
    for layout, cost in sorted(offers, key=lambda offer: offer[1]):
        best.setdefault(layout, cost)
    floor = min(best.values())
    return tuple((layout, cost - floor) for layout, cost in best.items())[:BEAM]


class LayoutCosts:
    """What one side of a value charges to have it in any layout, from its prices for a few."""

    def __init__(self, reshard_cost: ReshardCost, prices: Prices, is_supply: bool) -> None:
        self.reshard_cost, self.prices, self.is_supply = reshard_cost, prices, is_supply
        self._known: dict[Layout, int] = {}

    def at(self, layout: Layout) -> int:
        if (cost := self._known.get(layout)) is None:
            move = self.reshard_cost.move
            self._known[layout] = cost = min(
                price + (move(quoted, layout) if self.is_supply else move(layout, quoted))
                for quoted, price in self.prices
            )
        return cost


class ConsumerCosts:
    """What all the users of a value charge. They may share one move, to a hub."""

    def __init__(self, reshard_cost: ReshardCost, needs: tuple[tuple[LayoutCosts, int], ...]) -> None:
        self.reshard_cost, self.needs = reshard_cost, needs
        wanted = dict.fromkeys(layout for need, _ in needs for layout, _ in need.prices)
        hubs = sorted(((layout, self.unshared(layout)) for layout in wanted), key=lambda hub: hub[1])
        self.hubs = hubs[:BEAM]
        self._known: dict[Layout, tuple[int, Layout]] = {}

    def unshared(self, layout: Layout) -> int:
        return sum(need.at(layout) * count for need, count in self.needs)

    def route(self, layout: Layout) -> tuple[int, Layout]:
        """The cost of serving all users from `layout`, and the hub to go through."""
        if layout not in self._known:
            routes = [(self.reshard_cost.move(layout, hub) + cost, hub) for hub, cost in self.hubs]
            self._known[layout] = min([(self.unshared(layout), layout), *routes], key=lambda route: route[0])
        return self._known[layout]


class OpSignature(NamedTuple):
    rule: Rule | None
    fixed: Strategy | None
    reshard_costs: tuple[ReshardCost, ...]  # operands, then results
    shared: frozenset[int]  # the operands that other ops read too


class Outcome(NamedTuple):
    best: Strategy
    needs: tuple[LayoutCosts, ...]
    offers: tuple[LayoutCosts, ...]


class Search:
    def __init__(self) -> None:
        self._quotes: dict[tuple[ReshardCost, Prices, bool], LayoutCosts] = {}
        self._demands: dict[tuple[ReshardCost, tuple[LayoutCosts, ...]], ConsumerCosts] = {}
        self._outcomes: dict[
            tuple[OpSignature, tuple[LayoutCosts, ...], tuple[ConsumerCosts, ...]], Outcome
        ] = {}

    def quote(
        self, reshard_cost: ReshardCost, offers: Iterable[tuple[Layout, int]], is_supply: bool
    ) -> LayoutCosts:
        key = (reshard_cost, _prices(offers), is_supply)
        return self._quotes.get(key) or self._quotes.setdefault(key, LayoutCosts(*key))

    def at_hand(self, reshard_cost: ReshardCost, layouts: Iterable[Layout]) -> LayoutCosts:
        return self.quote(reshard_cost, ((layout, 0) for layout in layouts), is_supply=True)

    def demand(self, reshard_cost: ReshardCost, needs: tuple[LayoutCosts, ...]) -> ConsumerCosts:
        if (key := (reshard_cost, needs)) not in self._demands:
            self._demands[key] = ConsumerCosts(reshard_cost, tuple(Counter(needs).items()))
        return self._demands[key]

    def visit(
        self, site: OpSignature, supplies: tuple[LayoutCosts, ...], demands: tuple[ConsumerCosts, ...]
    ) -> Outcome:
        if (key := (site, supplies, demands)) not in self._outcomes:
            self._outcomes[key] = self._visit(site, supplies, demands)
        return self._outcomes[key]

    def _visit(
        self, site: OpSignature, supplies: tuple[LayoutCosts, ...], demands: tuple[ConsumerCosts, ...]
    ) -> Outcome:
        itemsizes = tuple(reshard_cost.itemsize for reshard_cost in site.reshard_costs)
        rows = []
        for strategy in _candidates(site, supplies, demands):
            charges = [supply.at(layout) for supply, layout in zip(supplies, strategy.operands, strict=True)]
            charges += [
                demand.route(layout)[0] for demand, layout in zip(demands, strategy.results, strict=True)
            ]
            own = compute_cost(site.rule, strategy, itemsizes) if site.rule else 0
            rows.append((own + sum(charges), strategy, (*strategy.operands, *strategy.results), charges))
        rows.sort(key=lambda row: row[0])
        quotes = []
        for port, reshard_cost in enumerate(site.reshard_costs):
            # A neighbour hears of the layouts that are best overall, less its own charge for them.
            offers: dict[Layout, int] = {}
            for total, _, layouts, charges in rows:
                if len(offers) < BEAM:
                    offers.setdefault(layouts[port], total - charges[port])
            quotes.append(self.quote(reshard_cost, offers.items(), is_supply=port >= len(supplies)))
        return Outcome(rows[0][1], tuple(quotes[: len(supplies)]), tuple(quotes[len(supplies) :]))


def _candidates(
    site: OpSignature, supplies: tuple[LayoutCosts, ...], demands: tuple[ConsumerCosts, ...]
) -> list[Strategy]:
    if isinstance(site.fixed, Constraint):
        return site.fixed.variants(layout for layout, _ in (*supplies[0].prices, *demands[0].hubs))
    if site.fixed:
        return [site.fixed]
    assert site.rule is not None
    proposals = [[layout for layout, _ in supply.prices] for supply in supplies]
    for layouts, supply in zip(proposals, supplies, strict=True):
        layouts += [split for layout in layouts for split in _with_tokens_split(layout, supply.reshard_cost)]
    proposals += [[layout for layout, _ in demand.hubs] for demand in demands]
    choices = [
        c for port, layouts in enumerate(proposals) for x in layouts for c in choices_for(site.rule, port, x)
    ]
    for rank in range(2):
        choices += packed_choices(
            site.rule, {p: layouts[rank] for p, layouts in enumerate(proposals) if layouts[rank:]}
        )
    # A sum is finished before it fans out. Where branches meet again, each would count on the other to pay.
    choices = [choice for choice in choices if site.shared.isdisjoint(choice.carried)]
    return list(dict.fromkeys(strategies(site.rule, choices)))


def _with_tokens_split(layout: Layout, reshard_cost: ReshardCost) -> list[Layout]:
    """Where sequence parallelism starts: a partial projection, scattered along its longest token axis."""
    axes = [axis for axis in layout.partial if axis in reshard_cost.scattered]
    free = [dim for dim in range(len(layout.shape) - 1) if all(split.dim != dim for split in layout.splits)]
    if axes and free and reshard_cost.starts_scatter:
        dim = max(reversed(free), key=lambda dim: nominal(layout.shape[dim]))
        with contextlib.suppress(Inexpressible):
            partial = [axis for axis in layout.partial if axis not in axes]
            return [
                Layout.of(
                    layout.shape, (*layout.splits, Split.chunked(dim, layout.shape[dim], axes)), partial
                )
            ]
    return []
