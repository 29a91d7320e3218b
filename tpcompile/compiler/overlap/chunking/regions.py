"""Finds the ops around a collective that treat its tokens one by one, and so can run part by part.

The sharding rules say which ops those are: the ones in which the tokens are a factor, or part of one, that
is neither reduced nor needed whole.

Take the all-reduce of `[batch * length, width]` behind attention. Over the sequence, its region has the
output projection, the residual sum, the norm, the MLP and so on, and ends at attention on both sides. Over
the batch it has attention too.
"""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from tpcompile.compat import aten
from tpcompile.layout import Inexpressible, Size
from tpcompile.layout.sizes import divide, product
from tpcompile.rules import Rule
from tpcompile.rules.rule import Port
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import TO_SHARDS

from ...cost.products import is_matmul
from ...ir.node import info, layout_of, move_of, strategy_of
from ...ir.ops import communicates, constrain, move
from ...ir.parts import TokenIndex, Tokens, owners_of
from ...ir.program import arg, is_tensor, named_arguments, results_of, tensor_operands, value_of

# A rule with a `local` function may depend on a row's position, as `iota` and `scatter` do. These do not.
_IGNORES_POSITION = (
    aten.cat.default,
    aten.slice_scatter.default,
    aten.mean.dim,
    aten.full.default,
    aten.embedding.default,
)
SUMS = (aten.sum.default, aten.sum.dim_IntList)


class TokenIndices(NamedTuple):
    """Where the tokens are in one op's factors, operands and results. None stands for nowhere."""

    factor: TokenIndex | None
    operands: tuple[TokenIndex | None, ...]
    results: tuple[TokenIndex | None, ...]


@dataclass(eq=False)
class Region:
    tokens: Tokens
    ops: dict[fx.Node, TokenIndices] = field(default_factory=dict)


def find_regions(graph: fx.Graph, outermost: bool) -> list[Region]:
    """Disjoint regions with a collective and a product: over the batch if `outermost`, else the sequence."""
    taken, regions = _output_head_products(graph), []
    for seed in sorted(filter(_moves_activations, graph.nodes), key=moved_elements, reverse=True):
        if seed not in taken and (choices := list(_token_dimensions(seed))):
            region = _grow(seed, *choices[0 if outermost else -1], taken)
            taken.update(region.ops)
            if any((rule := info(op).rule) and rule.is_contraction for op in region.ops):
                regions.append(region)
    return regions


def moved_elements(node: fx.Node) -> int:
    return move_of(node).step.source.nominal_elements


def _moves_activations(node: fx.Node) -> bool:
    if not communicates(node) or info(arg(node, 0)[0]).is_resident or move_of(node).cargo == "weight":
        return False
    while len(node.users) == 1 and len(node.all_input_nodes) == 1 and node.target is not TO_SHARDS:
        (node,) = node.users
    return node.target is not TO_SHARDS or annotation_of(arg(node, 1)).kind != "weight"


def _token_dimensions(seed: fx.Node) -> Iterator[tuple[TokenIndex, Tokens]]:
    """All dimensions but the last. If batch and sequence are flattened, those of a view beside `seed`."""
    (before,), (after,) = arg(seed, 0), seed.users
    shape = layout_of(after).shape
    views = [arg(before, 0)] if before.target is aten.view.default else []
    views += [user for user in after.users if user.target is aten.view.default]
    shapes = [layout_of(view).shape for view in views] if len(shape) == 2 else []
    counts = max((other for other in [shape, *shapes] if other[-1:] == shape[-1:]), key=len)[:-1]
    for dim, count in enumerate(counts):
        inner = product(counts[dim + 1 :])
        # A dynamic batch is often tiny, and its parts would mostly be padding.
        if isinstance(count, int) or inner == 1:
            place = TokenIndex(0, inner) if len(shape) == 2 else TokenIndex(dim, 1)
            with contextlib.suppress(Inexpressible):
                held, wanted = (owners_of(layout_of(x), place, count) for x in (before, after))
                if (tokens := Tokens(count, held or wanted)).most_parts > 1:
                    yield place, tokens


def _grow(seed: fx.Node, place: TokenIndex, tokens: Tokens, taken: set[fx.Node]) -> Region:
    region, stack = Region(tokens), [(seed, 0, place)]
    while stack:
        op, port, place = stack.pop()
        if op in taken or op in region.ops or (indices := _token_indices(op, port, place, tokens)) is None:
            continue
        region.ops[op] = indices
        for operand, where in zip(tensor_operands(op), indices.operands, strict=True):
            stack += [(*_producer(operand), where)] if where else []
        for number, result in ({0: op} if is_tensor(op) else results_of(op)).items():
            if where := indices.results[number]:
                stack += [(user, tensor_operands(user).index(result), where) for user in result.users]
    return region


def _producer(tensor: fx.Node) -> tuple[fx.Node, int]:
    """The op behind a tensor, and the tensor's number among its operands and results."""
    op, number = (arg(tensor, 0), arg(tensor, 1)) if tensor.target is operator.getitem else (tensor, 0)
    return op, len(tensor_operands(op)) + number


def _token_indices(op: fx.Node, port: int, place: TokenIndex, tokens: Tokens) -> TokenIndices | None:
    if info(op).shares_memory or op.op != "call_function":
        return None
    if op.target in (move, constrain):
        ends = (*tensor_operands(op), *(op.users if op.target is move else ()))
        fits = all(tokens.admits(layout_of(end), place) for end in ends)
        return TokenIndices(None, (place,), (place,)) if fits else None
    if (rule := info(op).rule) is None or not _ignores_position(op, rule, tokens):
        return None
    ports, strategy = (*rule.operands, *rule.results), strategy_of(op)
    if (factor := _factor_at(rule, ports[port], place, tokens.count)) is None or factor.dim in rule.whole:
        return None
    if factor.dim in rule.reduced and not _adds_up_exactly(op, tokens):
        return None
    if any(dim.window and factor.dim in dim.factors for each in ports for dim in each.dims or ()):
        return None
    places = [_place_of(rule, each, factor) for each in ports]
    layouts = zip((strategy.factors, *strategy.operands, *strategy.results), (factor, *places), strict=True)
    if not all(tokens.admits(layout, where) for layout, where in layouts if where):
        return None
    return TokenIndices(factor, tuple(places[: len(rule.operands)]), tuple(places[len(rule.operands) :]))


def _ignores_position(op: fx.Node, rule: Rule, tokens: Tokens) -> bool:
    if rule.guarded and tokens.is_dynamic and tokens.owners:  # a part no longer knows which rows are padding
        return False
    if rule.is_contraction and named_arguments(op).get("dropout_p"):
        return False
    return rule.local is None or rule.is_view or op.target in _IGNORES_POSITION


def _adds_up_exactly(op: fx.Node, tokens: Tokens) -> bool:
    """Other reductions over tokens, such as a weight's gradient, read the joined parts and so round once."""
    return (
        op.target in SUMS and value_of(op).dtype in (torch.float32, torch.float64) and not tokens.is_dynamic
    )


def _factor_at(rule: Rule, port: Port, place: TokenIndex, count: Size) -> TokenIndex | None:
    for factor, stride in port.dims[place.dim].strides(rule.sizes) if port.dims else ():
        block = divide(place.block, stride)
        if block is not None and divide(rule.sizes[factor], block * count) is not None:
            return TokenIndex(factor, block)
    return None


def _place_of(rule: Rule, port: Port, factor: TokenIndex) -> TokenIndex | None:
    for number, dim in enumerate(port.dims or ()):
        for each, stride in dim.strides(rule.sizes):
            if each == factor.dim:
                return TokenIndex(number, factor.block * stride)
    return None


def _output_head_products(graph: fx.Graph) -> set[fx.Node]:
    """The products with any weight that feeds a softmax. Joining the parts of logits would cost too much."""
    sources: dict[fx.Node, fx.Node] = {}  # where each tensor comes from, through its first operand
    products = set(filter(is_matmul, graph.nodes))
    for node in graph.nodes:
        operands = tensor_operands(node) or node.all_input_nodes
        sources[node] = node if node in products or not operands else sources[operands[0]]
    peaks = graph.find_nodes(op="call_function", target=aten.amax.default)
    logits = [
        sources[peak] for peak in peaks if sources[peak].target in (aten.mm.default, aten.addmm.default)
    ]
    heads = {sources[tensor_operands(product)[-1]] for product in logits}
    return {product for product in products if sources[tensor_operands(product)[-1]] in heads}
