"""Gives every op a strategy, and so every tensor a layout.

Prices flow along the graph in both directions, as in min-sum message passing: producers quote what
each layout costs to make, and users what it costs to go on from. A last sweep then commits op by op.
"""

from ..layout import Layout
from ..report import Note
from ..source import source_line
from .costs import Tariff
from .dataflow import Dataflow, Op, Value, read_dataflow
from .program import Program
from .search import Demand, Outcome, Quote, Search, Site

# The second round carries what one user of a value asked for on to the others.
ROUNDS = 2


def propagate(program: Program) -> None:
    flow = read_dataflow(program.graph, program)
    state = _Propagation(program, flow)
    state.quote_offers()
    program.report.fallbacks += _fallbacks(flow, state.offers)
    state.quote_needs()
    for _ in range(ROUNDS - 1):
        state.quote_offers()
        state.quote_needs()
    state.commit()
    for node, value in flow.values.items():
        node.meta["layout"] = value.producer.node.meta["strategy"].results[value.number]
        node.meta["tariff"] = state.tariffs[value]


def _fallbacks(flow: Dataflow, offers: dict[Value, Quote]) -> list[Note]:
    """Judged by the first offers, since the gather may later be moved upstream of the op."""
    return [
        Note(str(op.node.target), f"{op.why_whole}, so it runs on gathered inputs", source_line(op.node))
        for op in flow.ops
        if op.why_whole and any(offers[value].prices[0][0].splits for value in op.operands)
    ]


class _Propagation:
    def __init__(self, program: Program, flow: Dataflow) -> None:
        self.ops, self.search = flow.ops, Search()
        self.tariffs: dict[Value, Tariff] = {}
        self.sites: dict[Op, Site] = {}
        interned: dict[Tariff, Tariff] = {}
        for op in flow.ops:
            for value in op.results:
                scattered = frozenset(program.sequence_axes if value.is_activation else ())
                tariff = Tariff(value.itemsize, value.anchored, scattered)
                self.tariffs[value] = interned.setdefault(tariff, tariff)
            tariffs = tuple(self.tariffs[value] for value in (*op.operands, *op.results))
            shared = frozenset(port for port, value in enumerate(op.operands) if len(value.uses) > 1)
            self.sites[op] = Site(op.rule, op.fixed, tariffs, shared)
        self.offers: dict[Value, Quote] = {}
        self.supplies: dict[Op, tuple[Quote, ...]] = {}
        self.needs: dict[Op, tuple[Quote, ...]] = {}
        self.demands: dict[Value, Demand] = {v: self.search.demand(t, ()) for v, t in self.tariffs.items()}

    def quote_offers(self) -> None:
        for op in self.ops:
            self.supplies[op] = tuple(self._supply(op, port) for port in range(len(op.operands)))
            self.offers.update(zip(op.results, self._visit(op, self.supplies[op]).offers, strict=True))

    def quote_needs(self) -> None:
        for op in reversed(self.ops):
            for value in op.results:
                needs = tuple(self.needs[user][port] for user, port in value.uses)
                self.demands[value] = self.search.demand(self.tariffs[value], needs)
            self.needs[op] = self._visit(op, self.supplies[op]).needs

    def commit(self) -> None:
        at_hand: dict[Value, dict[Layout, None]] = {}
        for op in self.ops:
            supplies = tuple(
                self.search.at_hand(self.tariffs[value], at_hand[value]) for value in op.operands
            )
            strategy = self._visit(op, supplies).best
            op.node.meta.update(strategy=strategy, rule=op.rule)
            for value, layout in zip(op.operands, strategy.operands, strict=True):
                at_hand[value][layout] = None
            for value, layout in zip(op.results, strategy.results, strict=True):
                at_hand[value] = dict.fromkeys([layout, self.demands[value].route(layout)[1]])

    def _supply(self, op: Op, port: int) -> Quote:
        value = op.operands[port]
        if len(value.uses) == 1 or op not in self.needs:
            return self.offers[value]
        return self.search.supply_to_one(self.offers[value], self.demands[value], self.needs[op][port])

    def _visit(self, op: Op, supplies: tuple[Quote, ...]) -> Outcome:
        return self.search.visit(self.sites[op], supplies, tuple(self.demands[value] for value in op.results))
