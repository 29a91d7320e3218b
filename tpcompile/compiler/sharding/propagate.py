"""Gives every op a strategy, and so every tensor a layout.

Prices flow along the graph in both directions, as in min-sum message passing: producers quote what
each layout costs to make, and users what it costs to go on from. A third sweep commits op by op.
"""

from tpcompile.api.report import Note
from tpcompile.compiler.cost.reshard import ReshardCost, cheapest_routes
from tpcompile.compiler.ir.node import info, set_info
from tpcompile.compiler.ir.ops import constrain
from tpcompile.compiler.ir.program import Program
from tpcompile.compiler.ir.source import source_line
from tpcompile.layout import Axis, Layout
from tpcompile.rules import Strategy
from tpcompile.runtime.boundary import FROM_SHARDS

from .dataflow import Op, Value, read_dataflow
from .refine import Refinement
from .search import ConsumerCosts, LayoutCosts, OpSignature, Outcome, Search


def propagate(program: Program) -> None:
    flow = read_dataflow(program.graph, program)
    data_axes = _data_axes(program, flow.ops)
    reshard_costs = {
        value: _reshard_cost(program, value, data_axes) for op in flow.ops for value in op.results
    }
    sweeps = _Sweeps(flow.ops, reshard_costs)
    sweeps.quote_offers()
    sweeps.quote_needs()
    chosen = sweeps.commit()
    Refinement(chosen, reshard_costs).run()
    for op, strategy in chosen.items():
        set_info(op.node, strategy=strategy, rule=op.rule)
        # Judged by the offers, since the gather may have moved upstream of the op.
        if op.why_whole and any(sweeps.offers[value].prices[0][0].splits for value in op.operands):
            reason = f"{op.why_whole}, so it runs on gathered inputs"
            program.result.fallbacks.append(Note(str(op.node.target), reason, source_line(op.node)))
    for node, value in flow.values.items():
        layout = chosen[value.producer].results[value.number]
        wanted = tuple(dict.fromkeys(chosen[user].operands[port] for user, port in value.uses))
        routes = cheapest_routes(reshard_costs[value], layout, wanted)[1]
        set_info(node, layout=layout, routes=routes, is_resident=bool(value.anchored))


def _data_axes(program: Program, ops: list[Op]) -> frozenset[Axis]:
    """The axes that split a batch, beside the model's. Along them weights travel to the data, as in FSDP."""
    batch_axes = {
        axis
        for op in ops
        if op.fixed and op.node.target in (FROM_SHARDS, constrain) and not op.results[0].anchored
        for split in op.fixed.results[0].splits
        if split.dim == 0
        for axis in split.axes
    }
    ranked = sorted(program.mesh.axes, key=lambda axis: (axis.name == "tp", axis not in batch_axes))
    return frozenset(batch_axes).difference(ranked[-1:])


def _reshard_cost(program: Program, value: Value, data_axes: frozenset[Axis]) -> ReshardCost:
    scattered = frozenset(program.sequence_axes if value.is_activation else ())
    starts_scatter = bool(scattered) and value.is_projection
    discounted = data_axes if value.anchored else frozenset()
    return ReshardCost(value.itemsize, value.anchored, scattered, starts_scatter, discounted)


class _Sweeps:
    def __init__(self, ops: list[Op], reshard_costs: dict[Value, ReshardCost]) -> None:
        self.ops, self.reshard_costs, self.search = ops, reshard_costs, Search()
        self.sites = {op: self._site(op) for op in ops}
        self.offers: dict[Value, LayoutCosts] = {}
        self.demands: dict[Value, ConsumerCosts] = {
            v: self.search.demand(t, ()) for v, t in reshard_costs.items()
        }

    def _site(self, op: Op) -> OpSignature:
        reshard_costs = tuple(self.reshard_costs[value] for value in (*op.operands, *op.results))
        shared = frozenset(
            port
            for port, value in enumerate(op.operands)
            if len(value.uses) > 1 and not info(value.producer.node).fans_out_partial
        )
        return OpSignature(op.rule, op.fixed, reshard_costs, shared)

    def quote_offers(self) -> None:
        for op in self.ops:
            outcome = self._visit(op, [self.offers[value] for value in op.operands])
            self.offers.update(zip(op.results, outcome.offers, strict=True))

    def quote_needs(self) -> None:
        needs: dict[Op, tuple[LayoutCosts, ...]] = {}
        for op in reversed(self.ops):
            for value in op.results:
                quotes = tuple(needs[user][port] for user, port in value.uses)
                self.demands[value] = self.search.demand(self.reshard_costs[value], quotes)
            needs[op] = self._visit(op, [self.offers[value] for value in op.operands]).needs

    def commit(self) -> dict[Op, Strategy]:
        chosen: dict[Op, Strategy] = {}
        at_hand: dict[Value, dict[Layout, None]] = {}
        for op in self.ops:
            supplies = [
                self.search.at_hand(self.reshard_costs[value], at_hand[value]) for value in op.operands
            ]
            chosen[op] = strategy = self._visit(op, supplies).best
            for value, layout in zip(op.operands, strategy.operands, strict=True):
                at_hand[value][layout] = None
            for value, layout in zip(op.results, strategy.results, strict=True):
                at_hand[value] = dict.fromkeys([layout, self.demands[value].route(layout)[1]])
        return chosen

    def _visit(self, op: Op, supplies: list[LayoutCosts]) -> Outcome:
        return self.search.visit(self.sites[op], tuple(supplies), tuple(self.demands[v] for v in op.results))
