"""Fixes the layouts of each mixture of experts. Its tokens stay where the roles put them, as do its weights.

An axis that splits only the experts, or their width, leaves a partial sum. One that splits the tokens too
leaves none: along it, `lowering/dispatch.py` sends each token to its experts' ranks, and back.
"""

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import fx

from tpcompile.compat import aten
from tpcompile.experts.ops import EXPERTS_OUTER, SORT_SCORES
from tpcompile.layout import Axis, Layout, Shape, Split, coordinates
from tpcompile.layout.sizes import plain
from tpcompile.rules import Strategy, shape_of
from tpcompile.rules.strategy import Choice, realize
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS
from tpcompile.shards import Rank, spans_of

from ..ir.mixtures import WEIGHTS, Mixture, mixtures_of, token_arguments, token_results
from ..ir.node import set_info
from ..ir.program import Program, arg, call_of, is_tensor, named_arguments, results_of, value_of
from .dataflow import Dataflow, Op, OpResult
from .tokens import with_layout

_BATCHED = (aten.bmm.default, aten.baddbmm.default)


def fix_expert_layouts(program: Program, flow: Dataflow) -> None:
    ops = {op.node: op for op in flow.ops}
    for mixture in mixtures_of(program.graph):
        if all(ops[node].rule for node in mixture.members):
            splits = _Splits(program, flow, mixture, ops[mixture.forward])
            for op in map(ops.__getitem__, mixture.members):
                op.rule, op.fixed, op.required = None, splits.strategy(op.node), ()
                set_info(op.node, is_expert_op=True, is_private=op.node.target is SORT_SCORES)
                for number, result in results_of(op.node).items():
                    set_info(result, is_private=number not in token_results(op.node))
                if op.node.target is EXPERTS_OUTER and program.token_axes:
                    _mark_as_gradient(op.results[0])
    _keep_batched_experts_in_place(program, flow)


def _keep_batched_experts_in_place(program: Program, flow: Dataflow) -> None:
    """Where a batched product runs every expert on rows of its own, those rows travel, as in GShard."""
    products = [op for op in flow.ops if op.required and op.node.target in _BATCHED]
    choices: dict[Hashable, tuple[Choice, ...]] = {}  # by the sizes of the product, which backward's share
    for op in products:
        assert op.rule is not None
        for port, stored in enumerate(map(_stored_layout, op.operands)):
            splits = [x for x in stored.layout.splits if x.dim == 0] if stored else []
            if stored and (axes := _axes(splits) & {*program.token_axes} & stored.expert_axes):
                kept = with_layout(op.rule, port, _without(stored.layout, {*stored.layout.axes} - axes))[0]
                choices[frozenset(Counter(op.rule.sizes).items())] = kept
    for op in products:
        assert op.rule is not None
        if by_expert := choices.get(frozenset(Counter(op.rule.sizes).items())):
            taken = {axis for choice in by_expert for axis in choice.axes}
            others = tuple(choice for choice in op.required if taken.isdisjoint(choice.axes))
            op.required = (*by_expert, *others) if realize(op.rule, (*by_expert, *others)) else op.required


def _mark_as_gradient(value: OpResult) -> None:
    value.is_weight = True
    for op in (op for op, _ in value.uses if all(x.is_weight for x in op.operands)):
        for result in op.results:
            _mark_as_gradient(result)


class _Stored(NamedTuple):
    layout: Layout  # once `fully_shard` has gathered it
    expert_axes: frozenset[Axis]


def _stored_layout(value: OpResult) -> _Stored | None:
    """Of a weight, if it stays where it is through its views and casts."""
    op = value.producer
    if op.node.target is FROM_SHARDS and op.fixed:
        roles, layout = annotation_of(arg(op.node, 1)).roles, op.fixed.results[0]
        experts = frozenset(axis for axis in layout.axes if axis.name in roles.expert_parallel)
        gathered = (axis for axis in layout.axes if axis.name in roles.fully_shard and axis not in experts)
        return _Stored(_without(layout, gathered), experts)
    for port, operand in enumerate(op.operands if op.rule and value.is_weight else ()):
        if stored := _stored_layout(operand):
            layouts = with_layout(op.rule, port, stored.layout)[1]
            return stored._replace(layout=layouts[len(op.operands) + value.number]) if layouts else None
    return None


def _without(layout: Layout, axes: Iterable[Axis]) -> Layout:
    return functools.reduce(Layout.gathered, sorted(axes, reverse=True), layout)


class _Splits:
    """How one mixture's tokens, experts and width are split, each as if on dimension 0."""

    def __init__(self, program: Program, flow: Dataflow, mixture: Mixture, forward: Op) -> None:
        given = named_arguments(mixture.forward)
        self.packing = given["packing"]
        self.tokens = [split for split in forward.results[0].tokens if split.dim == 0]
        shape = shape_of(value_of(given["w_out"]))
        found = _stored_layout(flow.values[given["w_out"]])
        stored = found.layout if found else Layout.of(shape)
        self.experts = [split for split in stored.splits if split.dim == 0]
        if not _is_a_partition(stored, _axes(self.experts)):
            self.experts = []
        busy = {*program.data_axes, *_axes(self.experts)}
        self.width = [
            x.moved(0, x.digit.block) for x in stored.splits if x.dim == 2 and busy.isdisjoint(x.axes)
        ]
        weights = (flow.values[given[name]] for name in WEIGHTS if given[name])
        others = frozenset[Axis]().union(*(x.resident_axes for x in weights)) - busy - _axes(self.width)
        if others and not self.width:  # the plan splits another dimension, but the work is still shared
            self.width = [Split.chunked(0, shape[2], sorted(others))]
        self.summed = _axes([*self.experts, *self.width]) - _axes(self.tokens)

    def strategy(self, node: fx.Node) -> Strategy:
        given, tokens, shapes = named_arguments(node), token_arguments(node), _result_shapes(node)
        operands = [
            self._of_tokens(x) if name in tokens else self._of_weight(name, shape_of(value_of(x)))
            for name, x in given.items()
            if isinstance(x, fx.Node) and is_tensor(x)
        ]
        results = [
            Layout.of(shape, self.tokens, self.summed) if i in token_results(node) else Layout.of(shape)
            for i, shape in enumerate(shapes)
        ]
        if node.target is EXPERTS_OUTER:
            results = [self._of_gradient(given, shapes[0])]
        return Strategy(tuple(operands), tuple(results))

    def _of_tokens(self, node: fx.Node) -> Layout:
        return Layout.of(shape_of(value_of(node)), self.tokens)

    def _width_on(self, dim: int, is_packed: bool) -> list[Split]:
        stride = 2 if is_packed and self.packing == "interleaved" else 1
        return [split.moved(dim, plain(split.digit.block * stride)) for split in self.width]

    def _of_weight(self, name: str, shape: Shape) -> Layout:
        """Or of the rows that are a rank's own, which count as replicated."""
        if name not in WEIGHTS:
            return Layout.of(shape)
        width = [] if name == "b_out" else self._width_on(2 if name == "w_out" else 1, name != "w_out")
        return Layout.of(shape, [*self.experts, *width])

    def _of_gradient(self, given: dict[str, fx.Node], shape: Shape) -> Layout:
        rows = given["rows"]
        is_hidden = rows.target is operator.getitem and arg(rows, 1) == 2
        width = (
            [] if rows.target is SORT_SCORES else self._width_on(2 if given["transposed"] else 1, is_hidden)
        )
        return Layout.of(shape, [*self.experts, *width], _axes(self.tokens) - _axes(self.experts))


def _axes(splits: Iterable[Split]) -> set[Axis]:
    return {axis for split in splits for axis in split.axes}


def _is_a_partition(layout: Layout, axes: set[Axis]) -> bool:
    """Whether each rank holds one run of experts, which no other holds."""
    runs = [spans_of(layout, 0, Rank(rank)) for rank in coordinates(axes)]
    return max(map(len, runs)) == 2 and sum(run[1] - run[0] for run in runs if run) == layout.shape[0]


def _result_shapes(node: fx.Node) -> list[Shape]:
    return [shape_of(x) for x in call_of(node).results]
