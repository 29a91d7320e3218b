"""Finds the batch and the sequence in the dataflow, and has the axes with those roles split them.

Attention says which dimensions they are. Where a graph has none, a product with a weight does: its rows are
the tokens, with the batch outermost. From each such tensor the split is followed through the rules in both
directions, also where `[batch, length]` is flattened or transposed.

The products, and the ops that read a weight or make its gradient, are then *required* to split their tokens
so. Propagation decides all else, such as whether the labels are shifted before they are split.
"""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tpcompile.blockwise.ops import BLOCKWISE, BLOCKWISE_BACKWARD
from tpcompile.compat import ATTENTION_OPS
from tpcompile.layout import Axis, Digit, Inexpressible, Layout, Shape, Size, Split
from tpcompile.layout import ranges as sets
from tpcompile.rules import Rule
from tpcompile.rules.flex import FLEX, FLEX_BACKWARD
from tpcompile.rules.strategy import Choice, choices_for, realize

from ..ir.node import info
from ..ir.ops import constrain
from ..ir.program import Program, phase_of
from .dataflow import Dataflow, Op, OpResult

# The port of each attention op's queries. Its keys and values come next.
_QUERY_PORTS = {
    **dict.fromkeys([*ATTENTION_OPS, BLOCKWISE, FLEX, FLEX_BACKWARD], 0),
    **dict.fromkeys(ATTENTION_OPS.values(), 1),
    BLOCKWISE_BACKWARD: 3,
}
Choices = tuple[Choice, ...]


class _Seed(NamedTuple):
    value: OpResult
    shape: Shape
    batch: int | None  # the dimensions
    sequence: int | None


def split_tokens(program: Program, flow: Dataflow) -> None:
    """Sets `Op.required` and `OpResult.tokens`, and finds the gradients of the weights."""
    seeds = list(_seeds(flow, shares_rows=not program.batch_axes))
    batch, sequence = _Walk(lambda op, choices: True), _Walk(_keeps_positions_apart)
    for value, shape, batch_dim, sequence_dim in seeds:
        if program.batch_axes and batch_dim is not None and shape[batch_dim] != 1:
            batch.spread(
                value, Layout.of(shape, [Split.chunked(batch_dim, shape[batch_dim], program.batch_axes)])
            )
        if program.context_axes and sequence_dim is not None and shape[sequence_dim] != 1:
            split = _sequence_split(program, sequence_dim, shape[sequence_dim])
            sequence.spread(value, Layout.of(shape, [split]))
    for op in flow.ops:
        if op.rule:
            _require(op, op.rule, batch.choices.get(op, ()), _by_heads(op) or sequence.choices.get(op, ()))
            if op not in sequence.choices and (detour := sequence.detours.get(op)):
                both = (*batch.choices.get(op, ()), *detour)
                op.required = both if realize(op.rule, both) else op.required
        for value in op.results:
            value.tokens = tuple(
                s for walk in (batch, sequence) if value in walk.layouts for s in walk[value]
            )
        if op.operands and all(value.is_weight for value in op.operands):
            for value in op.results:
                value.is_weight = True


def _sequence_split(program: Program, dim: int, size: Size) -> Split:
    """Where ranks keep their queries under a causal mask, each gets an early and a late chunk.

    On 2 ranks that is chunks 0 and 3, and 1 and 2, which see equally many keys.
    """
    ranks = math.prod(axis.size for axis in program.context_axes)
    chunks = 2 * ranks if program.has_causal_queries else ranks
    # A dynamic length is padded to equal slots, which sequence parallelism must be able to share out further.
    slots = math.prod(axis.size for axis in program.sequence_axes)
    digit = Digit(1, size) if isinstance(size, int) else Digit(1, chunks * slots, size)
    pieces = sets.chunks(digit.extent, chunks)
    owned = tuple(sets.union([*pieces[i], *pieces[-1 - i if chunks > ranks else i]]) for i in range(ranks))
    return Split(dim, digit, program.context_axes, owned)


def _seeds(flow: Dataflow, shares_rows: bool) -> Iterator[_Seed]:
    """With `shares_rows`, the rows of a matrix also count as a sequence."""
    forward = [(op, op.rule) for op in flow.ops if op.rule and phase_of(op.node) == "forward"]
    for op, rule in forward:
        if op.node.target in _QUERY_PORTS:
            yield _Seed(op.operands[0], rule.operands[0].shape, 0, 2)
            yield _Seed(op.results[0], rule.results[0].shape, 0, 2)
    for op, rule in forward:
        if rule.is_contraction and op.node.target not in _QUERY_PORTS:
            value, shape, dims = _tokens_of_product(op, rule)
            if dims:
                yield _Seed(value, shape, dims[0], dims[1] if dims[1:] else dims[0] if shares_rows else None)


def _tokens_of_product(op: Op, rule: Rule) -> tuple[OpResult, Shape, list[int]]:
    """Its result, after the view that parts batch from sequence, with the dimensions that no weight has."""
    weights = [port for value, port in zip(op.operands, rule.operands, strict=True) if value.is_weight]
    value, port = op.results[0], rule.results[0]
    features = frozenset[int]().union(*(weight.factors for weight in weights))
    dims = [i for i, dim in enumerate(port.dims or ()) if dim.factors and features.isdisjoint(dim.factors)]
    if not weights or value.is_weight:
        return value, port.shape, []
    view = next((user for user, _ in value.uses if user.rule and user.rule.is_view), None)
    if view and view.rule and (after := view.rule.results[0]).dims and len(after.dims) > len(port.shape):
        before = view.rule.operands[0].dims or ()
        tokens = {factor for i in dims for factor in before[i].factors}
        return view.results[0], after.shape, [i for i, d in enumerate(after.dims) if tokens >= {*d.factors}]
    return value, port.shape, dims


def _keeps_positions_apart(op: Op, choices: Choices) -> bool:
    """False for attention's products, if written out: both their queries and their keys are the sequence."""
    assert op.rule is not None
    if op.node.target in _QUERY_PORTS:
        return info(op.node).head_split is None
    is_of_activations = op.rule.is_contraction and not any(value.is_weight for value in op.operands)
    return not is_of_activations or (len(op.rule.results[0].shape) == 2 and _sums_tokens(op, choices))


def _sums_tokens(op: Op, choices: Choices) -> bool:
    """Whether it is a backward op that leaves no tokens, as that of a weight's gradient."""
    assert op.rule is not None
    strategy = realize(op.rule, choices)
    is_summed = strategy is not None and all(x.partial and not x.splits for x in strategy.results)
    return is_summed and phase_of(op.node) == "backward"


class _Walk:
    """Follows one role's split. The first layout to reach a tensor stays."""

    def __init__(self, enters: Callable[[Op, Choices], bool]) -> None:
        self.enters = enters
        self.layouts: dict[OpResult, Layout] = {}
        self.choices: dict[Op, Choices] = {}
        self.detours: dict[Op, Choices] = {}  # for the ops that need all the tokens

    def __getitem__(self, value: OpResult) -> tuple[Split, ...]:
        return self.layouts[value].splits

    def spread(self, seed: OpResult, layout: Layout) -> None:
        queue = deque([(seed, layout)])
        while queue:
            value, layout = queue.popleft()
            # Integers, such as positions, may index both queries and keys.
            if value in self.layouts or value.is_weight or not value.is_floating or not layout.splits:
                continue
            self.layouts[value] = layout
            for op, port in [(value.producer, len(value.producer.operands) + value.number), *value.uses]:
                queue += self._enter(op, port, layout)

    def _enter(self, op: Op, port: int, layout: Layout) -> list[tuple[OpResult, Layout]]:
        values = (*op.operands, *op.results)
        if op.node.target is constrain:
            return [(value, layout) for value in values]
        if op.rule is None or op in self.choices:
            return []
        choices, layouts = with_layout(op.rule, port, layout)
        if not choices and not op.rule.is_contraction:
            self.detours.setdefault(op, _by_features(op.rule, port, layout))
        if not choices or not self.enters(op, choices):
            return []
        self.choices[op] = choices
        return list(zip(values, layouts, strict=True))


@functools.lru_cache(maxsize=8192)
def with_layout(rule: Rule, port: int, layout: Layout) -> tuple[Choices, tuple[Layout, ...]]:
    """The choices under which a port is split just as `layout`, and how all ports then are."""
    by_axes: dict[tuple[Axis, ...], list[Choice]] = {}
    for choice in choices_for(rule, port, layout):
        by_axes.setdefault(choice.axes, []).append(choice)
    for choices in itertools.product(*by_axes.values()):
        if strategy := realize(rule, choices):
            with contextlib.suppress(Inexpressible):
                layouts = tuple(x.with_partial((), "sum") for x in (*strategy.operands, *strategy.results))
                if layouts[port] == layout:
                    return choices, layouts
    return (), ()


def _by_features(rule: Rule, port: int, layout: Layout) -> Choices:
    """Splits the longest other dimension, so that an all-to-all will do and no rank holds everything."""
    axes, shape = tuple(axis for split in layout.splits for axis in split.axes), layout.shape
    others = [
        d for d, size in enumerate(shape) if isinstance(size, int) and size >= math.prod(a.size for a in axes)
    ]
    for dim in sorted(set(others) - {split.dim for split in layout.splits}, key=lambda dim: -shape[dim]):
        if choices := with_layout(rule, port, Layout.of(shape, [Split.chunked(dim, shape[dim], axes)]))[0]:
            return choices
    return ()


def _by_heads(op: Op) -> Choices:
    if (split := info(op.node).head_split) is None or op.rule is None:
        return ()
    port = _QUERY_PORTS[op.node.target]
    return with_layout(op.rule, port, Layout.of(op.rule.operands[port].shape, [split]))[0]


def _require(op: Op, rule: Rule, batch: Choices, sequence: Choices) -> None:
    choices = (*batch, *sequence) if realize(rule, (*batch, *sequence)) else batch
    makes_gradient = bool(choices) and op.node.target not in _QUERY_PORTS and _sums_tokens(op, choices)
    axes = {axis for choice in choices for axis in choice.axes}
    if any(value.resident_axes & axes for value in op.operands if not value.is_weight):
        return  # it reads a cache, which stays where it is
    if rule.is_contraction or makes_gradient or any(value.is_weight for value in op.operands):
        op.required = choices
    for value in op.results:
        value.is_weight |= makes_gradient
