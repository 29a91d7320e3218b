"""Rewrites each collective as a move between layouts.

Every tensor of the rank's graph counts as replicated, except right at a collective. On 2 ranks:

    all_reduce(x[4, 8])      x is declared partial, and moved to replicated
    all_gather(x[4, 8])      x is declared this rank's shard of a stack [2, 4, 8], and moved to replicated
    reduce_scatter(x[4, 8])  x, as [2, 2, 8], is declared partial, and moved to split on dim 0
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import fx

from tpcompile.compat import aten, on_fake_tensors
from tpcompile.layout import Axis, Layout, Split, plan_reshard
from tpcompile.rules import Rule, rule_for, shape_of
from tpcompile.rules.strategy import choices_for, realize

from ...cost.ops import is_alias
from ...ir.node import Move, info, layout_of, set_info, strategy_of
from ...ir.ops import move
from ...ir.program import Program, arg, call_of, insert_before, name_of, provenance, value_of
from ...ir.recorder import Recorder, laid_out_like
from ...ir.source import source_line
from ...lowering.reshard import insert_move
from ...sharding.dataflow import read_dataflow
from .groups import ALL_GATHER, ALL_REDUCE, adopted, axes_by_group, group_of, reduction_of, replace_collective

_ACTIONS = {"all_reduce": "reduces", "all_gather": "gathers", "reduce_scatter": "reduces and scatters"}


def lift(program: Program) -> None:
    recorder, axes = Recorder(program.graph, program.fake_mode), axes_by_group(program)
    for start in adopted(program):
        result = _Lifting(recorder, start, axes[group_of(start)]).result()
        replace_collective(start, result)
    flow = read_dataflow(program.graph, program)
    for op in flow.ops:
        if op.node.target is not move and info(op.node).layout is None:
            set_info(op.node, rule=op.rule, strategy=realize(op.rule, ()) if op.rule else op.fixed)
    for node, value in flow.values.items():
        if info(node).layout is None:
            set_info(node, layout=strategy_of(value.producer.node).results[value.number])


def _replicated(node: fx.Node) -> Layout:
    return Layout.of(shape_of(value_of(node)))


class _Lifting:
    def __init__(self, recorder: Recorder, start: fx.Node, axis: Axis) -> None:
        self.recorder, self.start, self.axis = recorder, start, axis
        self.like, self._emit = value_of(next(iter(start.users))), functools.partial(recorder.insert, start)

    def result(self) -> fx.Node:
        x, like, ranks = arg(self.start, 0), self.like, self.axis.size
        if self.start.target is ALL_REDUCE:
            return self._move(self._as_partial(x), _replicated(x), like)
        if self.start.target is ALL_GATHER:
            entry = self._as_entry(x)
            gathered = self._move(entry, _replicated(entry))
            return self._emit(lambda y: laid_out_like(y.reshape(like.shape), like), gathered)
        stacked = self._emit(lambda y: y.reshape(ranks, *like.shape), x)
        return self._own_entry(self._move(self._as_partial(stacked), self._by_rank(stacked)))

    def _by_rank(self, stacked: fx.Node) -> Layout:
        return Layout.of(_replicated(stacked).shape, [Split.chunked(0, self.axis.size, [self.axis])])

    def _as_partial(self, x: fx.Node) -> fx.Node:
        alias = self._emit(aten.alias.default, x)
        reduction: Any = reduction_of(self.start)
        partial = _replicated(x).with_partial([self.axis], reduction)
        return _declare(alias, rule_for(call_of(alias)), 0, _replicated(x), partial)

    def _as_entry(self, x: fx.Node) -> fx.Node:
        stacked = self._emit(lambda y: y.expand(self.axis.size, *y.shape), x)
        layout = self._by_rank(stacked)
        return _declare(stacked, rule_for(call_of(stacked)), 1, layout, layout)

    def _own_entry(self, stacked: fx.Node) -> fx.Node:
        entry = insert_before(self.start, aten.select.int, (stacked, 0, 0), self.like)
        labels = range(self.like.ndim + 1)
        rule = Rule.of(call_of(entry), [labels], [labels[1:]], local=_only_entry, is_view=True)
        return _declare(entry, rule, 0, self._by_rank(stacked), _replicated(entry))

    def _move(self, x: fx.Node, target: Layout, value: torch.Tensor | None = None) -> fx.Node:
        if value is None:
            with on_fake_tensors(self.recorder.fake_mode):
                value = value_of(x).new_empty(value_of(x).shape)
        (step,) = plan_reshard(layout_of(x), target)
        each = Move(step, self._cause(step.kind), source_line(self.start))
        return insert_move(self.start, x, each, value, provenance(self.start, recomputable=False))

    def _cause(self, kind: str) -> str:
        maker = arg(self.start, 0)
        while is_alias(maker.target) or maker.target is aten.clone.default:
            maker = arg(maker, 0)
        name = name_of(maker.target)
        cause = f"the model {_ACTIONS[kind]} " + (f"the result of {name}" if name else "an input")
        count = info(self.start).merged_count
        return cause + (f", merged from {count} collectives" if count > 1 else "")


def _only_entry(local: Any) -> torch.Tensor:
    return local.x.reshape(local.shape())


def _declare(node: fx.Node, rule: Rule | None, port: int, layout: Layout, result: Layout) -> fx.Node:
    """`node` runs so that its `port` has `layout`, and its result is then taken to be in `result`."""
    strategy = realize(rule, choices_for(rule, port, layout)) if rule else None
    assert strategy is not None
    set_info(node, rule=rule, strategy=dataclasses.replace(strategy, results=(result,)), layout=result)
    return node
