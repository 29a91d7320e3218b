"""Gives every op a strategy, and so every tensor a layout.

This is min-sum message passing, in three sweeps. Going forward, each op finds what each layout of its results
costs to produce. Going backward, it finds what each layout of its operands costs from there on. Going forward
again, it commits to a strategy, given the layouts that exist by then. `search.py` has the step at one op, and
`refine.py` then checks the place of each collective against the exact cost.
"""

from collections.abc import Collection, Mapping, Sequence

from tpcompile.api.report import Note
from tpcompile.api.roles import NO_ROLES
from tpcompile.layout import Axis, Layout
from tpcompile.rules import Strategy
from tpcompile.runtime.boundary import FROM_SHARDS

from ..cost.layouts import ReshardCost, cheapest_routes
from ..ir.node import info, set_info
from ..ir.ops import constrain
from ..ir.program import Program, phase_of
from ..ir.source import source_line
from .dataflow import Op, OpResult, read_dataflow
from .experts import fix_expert_layouts
from .inputs import assume_split_inputs, split_inputs
from .refine import Refinement
from .search import LayoutCosts, OpSignature, Outcome, Search
from .tokens import split_tokens


def propagate(program: Program) -> None:
    flow = read_dataflow(program.graph, program)
    program.data_axes = frozenset(program.token_axes) or _marked_data_axes(program, flow.ops)
    if program.token_axes:
        split_tokens(program, flow)
    fix_expert_layouts(program, flow)
    inputs = assume_split_inputs(program, flow)
    costs = reshard_costs(flow.ops, program.data_axes, program.sequence_axes)
    sweeps = Sweeps(flow.ops, costs)
    chosen = sweeps.run()
    Refinement(chosen, costs).run()
    for op, strategy in chosen.items():
        set_info(op.node, strategy=strategy, rule=op.rule)
        # Not judged by the chosen layouts, since the gather may have moved upstream of the op.
        if op.fallback_reason and any(sweeps.producers[x].ranking[0][0].splits for x in op.operands):
            reason = f"{op.fallback_reason}, so it runs on gathered inputs"
            program.result.fallbacks.append(Note(str(op.node.target), reason, source_line(op.node)))
    for node, value in flow.values.items():
        layout = chosen[value.producer].results[value.number]
        wanted = tuple(dict.fromkeys(chosen[user].operands[port] for user, port in value.uses))
        routes = cheapest_routes(costs[value], layout, wanted)[1]
        is_resident = bool(value.resident_axes)
        set_info(node, layout=layout, routes=routes, is_resident=is_resident, is_weight=value.is_weight)
    split_inputs(program, inputs)


def _marked_data_axes(program: Program, ops: list[Op]) -> frozenset[Axis]:
    """With no roles, the axes that split the first dimension of an input or of a marked activation."""
    splits_batch = {
        axis.name
        for op in ops
        if op.fixed and op.node.target in (FROM_SHARDS, constrain) and not op.results[0].resident_axes
        for split in op.fixed.results[0].splits
        if split.dim == 0
        for axis in split.axes
    }
    names = [axis.name for axis in program.mesh.axes]
    others = [name for name in names if name == "tp" or name not in splits_batch]
    splits_batch.discard(NO_ROLES.tensor_axis(others or names))
    return frozenset(axis for axis in program.mesh.axes if axis.name in splits_batch)


def reshard_costs(
    ops: Sequence[Op], data_axes: Collection[Axis], sequence_axes: Collection[Axis]
) -> dict[OpResult, ReshardCost]:
    widest: dict[OpResult, int] = {}  # of a weight's gradient, on its way to being stored
    for op in (op for op in reversed(ops) if phase_of(op.node) == "backward"):
        for value in (value for value in op.results if value.is_weight):
            later = (widest.get(result, 0) for user, _ in value.uses for result in user.results)
            widest[value] = max([value.itemsize, *later])

    def of(value: OpResult) -> ReshardCost:
        # Under autocast a gradient is made in 16 bits and stored in 32. It must be summed in 32.
        itemsize = 2 * widest[value] if widest.get(value, 0) > value.itemsize else value.itemsize
        data = frozenset(data_axes if value.resident_axes or value.is_weight else ())
        sequence = frozenset(sequence_axes if value.is_activation else ())
        starts_scatter = bool(sequence) and value.is_projection
        return ReshardCost(itemsize, value.resident_axes, data, sequence, starts_scatter)

    return {value: of(value) for op in ops for value in op.results}


class Sweeps:
    def __init__(self, ops: Sequence[Op], costs: Mapping[OpResult, ReshardCost]) -> None:
        self.ops, self.costs, self.search = ops, costs, Search()
        self.signatures = {op: self._signature(op) for op in ops}
        self.producers: dict[OpResult, LayoutCosts] = {}
        self.consumers = {value: self.search.consumer_costs(cost, ()) for value, cost in costs.items()}

    def run(self) -> dict[Op, Strategy]:
        self._forward()
        self._backward()
        return self._commit()

    def _signature(self, op: Op) -> OpSignature:
        tensors = tuple(self.costs[value] for value in (*op.operands, *op.results))
        shared = frozenset(
            port
            for port, value in enumerate(op.operands)
            if len(value.uses) > 1 and not info(value.producer.node).fans_out_partial
        )
        return OpSignature(op.rule, op.fixed, tensors, shared, op.required)

    def _forward(self) -> None:
        for op in self.ops:
            outcome = self._visit(op, [self.producers[value] for value in op.operands])
            self.producers.update(zip(op.results, outcome.results, strict=True))

    def _backward(self) -> None:
        operands: dict[Op, tuple[LayoutCosts, ...]] = {}
        for op in reversed(self.ops):
            for value in op.results:
                each = tuple(operands[user][port] for user, port in value.uses)
                self.consumers[value] = self.search.consumer_costs(self.costs[value], each)
            operands[op] = self._visit(op, [self.producers[value] for value in op.operands]).operands

    def _commit(self) -> dict[Op, Strategy]:
        chosen: dict[Op, Strategy] = {}
        layouts: dict[OpResult, dict[Layout, int]] = {}  # in which each tensor exists already, so they cost 0
        for op in self.ops:
            available = [
                self.search.layout_costs(self.costs[x], layouts[x], is_producer=True) for x in op.operands
            ]
            chosen[op] = strategy = self._visit(op, available).best
            for value, layout in zip(op.operands, strategy.operands, strict=True):
                layouts[value][layout] = 0
            for value, layout in zip(op.results, strategy.results, strict=True):
                layouts[value] = dict.fromkeys([layout, self.consumers[value].route(layout)[1]], 0)
        return chosen

    def _visit(self, op: Op, producers: list[LayoutCosts]) -> Outcome:
        consumers = tuple(self.consumers[value] for value in op.results)
        return self.search.visit(self.signatures[op], tuple(producers), consumers)
