"""Improves a choice of strategies by its exact cost.

Message passing counts a cost once for each path that leads to it, so where branches meet again it can put a
collective in the wrong place. Here each collective is pushed downstream, then upstream, through a few ops,
and left wherever the whole graph is cheapest.
"""

import heapq
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from tpcompile.layout import Layout
from tpcompile.rules import Rule, Strategy
from tpcompile.rules.strategy import Choice, choices_for, packed_choices, strategies

from ..cost.layouts import LINK_LATENCY, ReshardCost, cheapest_routes, compute_cost
from .dataflow import Op, OpResult

REACH = 48  # ops that one push may change: a norm's backward has about 20
DETOUR = 3  # a push skips an op whose change would cost more than this many times the collective
SWEEPS = 2


class Refinement:
    def __init__(self, chosen: dict[Op, Strategy], costs: Mapping[OpResult, ReshardCost]) -> None:
        self.chosen, self.costs = chosen, costs
        self.ops = list(chosen)
        self.position = {op: i for i, op in enumerate(self.ops)}
        # How many consumers read each tensor in each layout.
        self.wanted = {v: Counter(chosen[op].operands[port] for op, port in v.uses) for v in costs}

    def run(self) -> None:
        for _ in range(SWEEPS):
            moved = [value for value in self.costs if self._move_cost(value) > LINK_LATENCY]
            if not sum(self._push(value, downstream) for value in moved for downstream in (True, False)):
                break

    def _produced_as(self, value: OpResult) -> Layout:
        return self.chosen[value.producer].results[value.number]

    def _move_cost(self, value: OpResult) -> int:
        return cheapest_routes(self.costs[value], self._produced_as(value), tuple(self.wanted[value]))[0]

    def _cost_around(self, op: Op) -> int:
        assert op.rule is not None
        values = (*op.operands, *op.results)
        own = compute_cost(op.rule, self.chosen[op], tuple(value.itemsize for value in values))
        return own + sum(map(self._move_cost, dict.fromkeys(values)))

    def _assign(self, op: Op, strategy: Strategy) -> None:
        for value, old, new in zip(op.operands, self.chosen[op].operands, strategy.operands, strict=True):
            wanted = self.wanted[value]
            wanted[new] += 1
            wanted[old] -= 1
            if not wanted[old]:
                del wanted[old]
        self.chosen[op] = strategy

    def _push(self, seed: OpResult, downstream: bool) -> bool:
        """Has one op after another accept the layout from the other side of `seed`'s move.

        A change may raise the cost and only pay off later, so all are made, and then those after the cheapest
        point are undone. Returns whether any stays.

        Take `relu(-a + b)`, where `a` and `b` are partial sums that are each all-reduced. Pushing `a`
        downstream makes `neg` read it partial, which only moves the all-reduce behind `neg`. Then `add` reads
        both operands partial, which leaves one all-reduce of the two. `relu` has no strategy that takes a
        partial sum, so the push ends there, and both changes stay.
        """
        limit, sign = DETOUR * self._move_cost(seed), 1 if downstream else -1
        targets: dict[Op, dict[int, Layout]] = {}  # the layouts that each op is asked to have, by port
        queue: list[int] = []  # the positions of those ops, nearest first

        def ask(op: Op, port: int, layout: Layout) -> None:
            ports = (*self.chosen[op].operands, *self.chosen[op].results)
            if op.rule is not None and ports[port] != layout:
                if op not in targets:
                    heapq.heappush(queue, sign * self.position[op])
                targets.setdefault(op, {}).setdefault(port, layout)

        def spread(value: OpResult, wanted: Layout) -> None:
            if downstream:
                for user, port in value.uses:
                    ask(user, port, self._produced_as(value))
            else:
                ask(value.producer, len(value.producer.operands) + value.number, wanted)

        spread(seed, max(self.wanted[seed], key=lambda x: self.costs[seed].move(self._produced_as(seed), x)))
        undo: list[tuple[Op, Strategy]] = []
        change = best = keep = 0  # the change in cost so far, its lowest, and the length of `undo` then
        while queue and len(undo) < REACH:
            op = self.ops[sign * heapq.heappop(queue)]
            old = self.chosen[op]
            if (step := self._adapt(op, targets[op], limit)) is not None:
                undo.append((op, old))
                if (change := change + step) < best:
                    best, keep = change, len(undo)
                new = self.chosen[op]
                results = zip(op.results, old.results, new.results, strict=True)
                operands = zip(op.operands, old.operands, new.operands, strict=True)
                for value, before, after in results if downstream else operands:
                    if before != after:
                        spread(value, after)
        for op, old in reversed(undo[keep:]):
            self._assign(op, old)
        return keep > 0

    def _adapt(self, op: Op, targets: dict[int, Layout], limit: int) -> int | None:
        """Switches to the cheapest strategy that has the target layouts, and returns the change in cost."""
        assert op.rule is not None
        old, before = self.chosen[op], self._cost_around(op)
        best, lowest = old, limit
        for strategy in _strategies_with(op.rule, old, tuple(targets.items()), op.required):
            self._assign(op, strategy)
            if (step := self._cost_around(op) - before) < lowest:
                best, lowest = strategy, step
        self._assign(op, best)
        return None if best is old else lowest


@lru_cache(maxsize=65536)
def _strategies_with(
    rule: Rule, current: Strategy, targets: tuple[tuple[int, Layout], ...], required: tuple[Choice, ...]
) -> list[Strategy]:
    """The strategies near `current` that have the most of the `targets`, and at least one."""
    layouts = enumerate((*current.operands, *current.results))
    choices = [c for port, x in (*targets, *layouts) for c in choices_for(rule, port, x)]
    choices += packed_choices(rule, dict(targets))
    met = {
        s: sum((*s.operands, *s.results)[port] == x for port, x in targets)
        for s in strategies(rule, choices, required)
    }
    most = max(1, *met.values())
    return [strategy for strategy in met if met[strategy] == most]
