"""Runs a rank's share of the sharded graph op by op. This takes a fraction of the time of recording it."""

import functools
import operator
from types import SimpleNamespace
from unittest import mock

import torch
from torch import fx

from tpcompile.compiler.ir.node import info, layout_of
from tpcompile.compiler.ir.ops import add_parts, constrain, join_parts, move, own_tokens, take_part
from tpcompile.compiler.ir.program import is_tensor, mutates, value_of
from tpcompile.compiler.ir.recorder import laid_out_like
from tpcompile.compiler.sharding.dataflow import reads_only_a_size
from tpcompile.rules import Call, run_local
from tpcompile.runtime import collectives
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS
from tpcompile.runtime.exchange import run_step

from .lockstep import Request


def run_directly(graph, root, inputs, rank, groups):
    """Yields each collective, and is sent its result."""
    values, inputs = {}, iter(inputs)
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(inputs)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(root)
        elif node.op == "output":
            return args[0]
        elif node.target is move:
            moves = zip(args[0], info(node).moves, strict=True)
            values[node] = yield from _together([run_step(x, each.step, rank) for x, each in moves], groups)
        else:
            values[node] = _compute(node, args, kwargs, rank, values)


def _compute(node, args, kwargs, rank, values):
    op, known = node.target, info(node)
    if op is FROM_SHARDS and 0 in known.layout.shape:
        return args[0].new_zeros([rank.size(size) for size in known.layout.shape])
    if op in (FROM_SHARDS, TO_SHARDS, constrain, own_tokens):
        return args[0]
    if op is take_part:
        return known.chunks.take(args[0], layout_of(node.args[0]), known.part, rank)
    if op is join_parts:
        return known.chunks.join(args[0], known.layout, rank)
    if op is add_parts:
        return functools.reduce(torch.add, args[0])
    if reads_only_a_size(node):
        return _number(value_of(node), rank)
    if known.rule is not None:
        return run_local(
            Call(op, tuple(args), dict(kwargs), value_of(node)), known.rule, known.strategy, rank
        )

    def as_traced(operand):
        if not is_tensor(operand) or mutates(node):
            return values[operand]
        x, like = values[operand], value_of(operand)
        strides = [_number(stride, rank) for stride in like.stride()]
        place = SimpleNamespace(
            ndim=x.ndim, stride=lambda: strides, storage_offset=lambda: _number(like.storage_offset(), rank)
        )
        return laid_out_like(x, place, same_offset=True)

    args, kwargs = fx.map_arg((node.args, node.kwargs), as_traced)
    return op(*args, **kwargs)


def _number(size, rank):
    return size if isinstance(size, int) else rank.size(size.node.expr)


def _together(steps, groups):
    """The transport cannot be paused at its collective. So it runs once to ask, and once more to finish."""
    steps = list(map(_Begun, steps))
    try:
        with mock.patch.object(collectives, "collectives", _Wire(None)):
            return collectives.run_together(steps, groups)
    except _Asked as asked:
        (request,) = asked.args
    with mock.patch.object(collectives, "collectives", _Wire((yield request))):
        return collectives.run_together(steps, groups)


class _Asked(Exception):
    pass


class _Wire:
    """Stands in for the functional collectives."""

    def __init__(self, answer):
        self.answer = answer

    def __getattr__(self, kind):
        return lambda data, *arguments: Request(kind, arguments[-1], data, arguments[:-1])

    def wait_tensor(self, request):
        if self.answer is None:
            raise _Asked(request)
        return self.answer


class _Begun:
    """A step that can be asked twice for its exchange."""

    def __init__(self, step):
        self.send, self.exchange = step.send, None
        try:
            self.exchange = next(step)
        except StopIteration as done:
            self.result = done.value

    def __next__(self):
        if self.exchange is None:
            raise StopIteration(self.result)
        return self.exchange
