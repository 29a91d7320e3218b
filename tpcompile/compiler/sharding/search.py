"""One step of propagation: an op's best strategies, given what each layout costs its neighbours.

The candidates are the strategies that fit some neighbour's cheapest layouts. Each costs the op's own work,
plus getting the operands into its layouts, plus going on from its results. The op then tells each neighbour
what its best few layouts cost, leaving out the share that came from that neighbour.

Take `y = x @ w` on 2 ranks, with 8 x 8 floats. `x` is split by column, `w` by row, and the user of `y` wants
it replicated. In microseconds on the reference machine:

    x, w -> y                           own work   operands   result   total
    columns, rows -> partial                 394          0      197     590
    replicated, replicated -> replicated     787        262        0    1049

So the first is best. The user of `y` hears that a partial `y` costs 0, and a replicated one 1049 - 394 = 656.

Everything here is interned and memoised, so equal layers share one search.
"""

import functools
from collections import Counter
from typing import NamedTuple, TypeAlias

from tpcompile.layout import Layout
from tpcompile.rules import Rule, Strategy
from tpcompile.rules.strategy import Choice, choices_for, packed_choices, strategies

from ..cost.layouts import ReshardCost, compute_cost
from .dataflow import Constraint
from .sequence import scatter_tokens

BEAM = 5  # the number of layouts that are kept for each tensor
Ranking: TypeAlias = tuple[tuple[Layout, int], ...]  # cheapest first, and the cheapest at 0


class LayoutCosts:
    """What each layout of a tensor costs its producer, or one consumer. Unranked layouts need a move."""

    def __init__(self, tensor: ReshardCost, ranking: Ranking, is_producer: bool) -> None:
        self.tensor, self.ranking, self.is_producer = tensor, ranking, is_producer
        self._known: dict[Layout, int] = {}

    def at(self, layout: Layout) -> int:
        if (lowest := self._known.get(layout)) is None:
            move = self.tensor.move
            self._known[layout] = lowest = min(
                cost + (move(ranked, layout) if self.is_producer else move(layout, ranked))
                for ranked, cost in self.ranking
            )
        return lowest


class ConsumerCosts:
    """What each layout of a tensor costs all its consumers. They may share one move, to a `hub` layout."""

    def __init__(self, tensor: ReshardCost, consumers: tuple[LayoutCosts, ...]) -> None:
        self.tensor, self._counts = tensor, Counter(consumers)
        wanted = dict.fromkeys(layout for consumer in self._counts for layout, _ in consumer.ranking)
        self.hubs = sorted(((x, self._unshared(x)) for x in wanted), key=lambda hub: hub[1])[:BEAM]
        self._known: dict[Layout, tuple[int, Layout]] = {}

    def _unshared(self, layout: Layout) -> int:
        return sum(consumer.at(layout) * count for consumer, count in self._counts.items())

    def route(self, layout: Layout) -> tuple[int, Layout]:
        """The cost of serving all consumers from `layout`, and the hub to go through."""
        if layout not in self._known:
            routes = [(self.tensor.move(layout, hub) + cost, hub) for hub, cost in self.hubs]
            self._known[layout] = min([(self._unshared(layout), layout), *routes], key=lambda route: route[0])
        return self._known[layout]


class OpSignature(NamedTuple):
    """All that the search knows of an op."""

    rule: Rule | None
    fixed: Strategy | None
    tensors: tuple[ReshardCost, ...]  # operands, then results
    shared: frozenset[int]  # the operands that other ops read too
    required: tuple[Choice, ...] = ()


class Outcome(NamedTuple):
    best: Strategy
    operands: tuple[LayoutCosts, ...]  # for their producers
    results: tuple[LayoutCosts, ...]  # for their consumers


Producers: TypeAlias = tuple[LayoutCosts, ...]  # one for each operand
Consumers: TypeAlias = tuple[ConsumerCosts, ...]  # one for each result


class Search:
    def __init__(self) -> None:
        self._interned = functools.cache(LayoutCosts)
        self.consumer_costs = functools.cache(ConsumerCosts)
        self.visit = functools.cache(self._visit)

    def layout_costs(self, tensor: ReshardCost, costs: dict[Layout, int], is_producer: bool) -> LayoutCosts:
        best = sorted(costs.items(), key=lambda entry: entry[1])[:BEAM]
        lowest = best[0][1]
        return self._interned(tensor, tuple((layout, cost - lowest) for layout, cost in best), is_producer)

    def _visit(self, op: OpSignature, producers: Producers, consumers: Consumers) -> Outcome:
        itemsizes = tuple(tensor.itemsize for tensor in op.tensors)
        rows = []
        for strategy in _candidates(op, producers, consumers):
            shares = [each.at(layout) for each, layout in zip(producers, strategy.operands, strict=True)]
            shares += [
                each.route(layout)[0] for each, layout in zip(consumers, strategy.results, strict=True)
            ]
            own = compute_cost(op.rule, strategy, itemsizes) if op.rule else 0
            rows.append((own + sum(shares), strategy, (*strategy.operands, *strategy.results), shares))
        rows.sort(key=lambda row: row[0])
        ports = []
        for port, tensor in enumerate(op.tensors):
            costs: dict[Layout, int] = {}
            for total, _, layouts, shares in rows:
                if len(costs) < BEAM:
                    costs.setdefault(layouts[port], total - shares[port])
            ports.append(self.layout_costs(tensor, costs, is_producer=port >= len(producers)))
        return Outcome(rows[0][1], tuple(ports[: len(producers)]), tuple(ports[len(producers) :]))


def _candidates(op: OpSignature, producers: Producers, consumers: Consumers) -> list[Strategy]:
    if isinstance(op.fixed, Constraint):
        return op.fixed.variants(layout for layout, _ in (*producers[0].ranking, *consumers[0].hubs))
    if op.fixed:
        return [op.fixed]
    assert op.rule is not None
    proposals = [[layout for layout, _ in producer.ranking] for producer in producers]
    for layouts, producer in zip(proposals, producers, strict=True):
        layouts += [split for layout in layouts for split in _with_tokens_split(layout, producer.tensor)]
    proposals += [[layout for layout, _ in consumer.hubs] for consumer in consumers]
    choices = [
        c for port, layouts in enumerate(proposals) for x in layouts for c in choices_for(op.rule, port, x)
    ]
    # A concatenation or a split can suit all its neighbours at once, in their best or second best layouts.
    for nth in range(2):
        choices += packed_choices(op.rule, {p: xs[nth] for p, xs in enumerate(proposals) if xs[nth:]})
    # A partial sum with several readers is reduced first. If it stayed partial along branches that meet
    # again, each would assume that the other has paid for the reduction.
    choices = [choice for choice in choices if op.shared.isdisjoint(choice.carried)]
    return list(dict.fromkeys(strategies(op.rule, choices, op.required)))


def _with_tokens_split(layout: Layout, tensor: ReshardCost) -> list[Layout]:
    """Sequence parallelism starts here, at a projection that is a partial sum."""
    axes = tuple(axis for axis in layout.partial if axis in tensor.sequence_axes)
    scattered = scatter_tokens(layout, axes) if axes and tensor.starts_scatter else None
    return [scattered] if scattered else []
