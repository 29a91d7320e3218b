"""Chooses the dimension to split in each weight, from a forward graph and no names.

Splitting one dimension of a weight splits others with it: a query projection's rows are the heads,
which are also the key projection's rows and the output projection's columns. Following the rules
from a weight finds such a family, and the collectives at its edges are its price. Families are
taken in the order of their price per byte of weights split.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from torch import fx

from tpcompile.compiler.cost.reshard import ANCHOR
from tpcompile.compiler.ir.program import value_of
from tpcompile.layout import Shape, Size
from tpcompile.layout.sizes import divide, nominal, product
from tpcompile.rules import shape_of

from .dataflow import Op, Value, read_dataflow

# Small weights of no family stay whole while they add less than this to a rank's ideal share.
REPLICATED_ALLOWANCE = Fraction(2, 100)
SMALL_WEIGHT_BYTES = 16 << 20
GATHER, ALL_REDUCE = 1, 2


class DimRef(NamedTuple):
    """The outermost digit within each `period` of a value's dimension."""

    value: Value
    dim: int
    period: Size


@dataclass
class Family:
    dims: dict[Value, int] = field(default_factory=dict)  # of the weights
    price: int = 0
    is_usable: bool = True  # not if it would split a weight twice, or gather one


def choose_split_dimensions(
    graph: fx.Graph, weights: list[fx.Node], given: dict[fx.Node, int | None], ranks: int
) -> dict[fx.Node, int]:
    """The weights to split besides those `given`, where None means replicated."""
    flow = read_dataflow(graph)
    nodes = {flow.values[node]: node for node in weights}
    chosen = {flow.values[node]: dim for node, dim in given.items()}
    families = _families(list(nodes))
    for family in sorted(
        families, key=lambda family: Fraction(family.price, sum(map(_bytes, family.dims)) or 1)
    ):
        fits = all(chosen.get(weight) in (None, dim) for weight, dim in family.dims.items())
        if fits and family.is_usable and _is_worth_splitting(family):
            chosen = family.dims | chosen
    allowance = REPLICATED_ALLOWANCE * sum(map(_bytes, nodes)) / ranks
    # The weights that only their own collective could split, smallest first.
    ungrouped_weights = {
        next(iter(f.dims)): f
        for f in sorted(families, key=lambda f: -f.price)
        if f.is_usable and len(f.dims) == 1
    }
    for weight in sorted((weight for weight in nodes if weight not in chosen), key=_bytes):
        allowance -= _bytes(weight) * Fraction(ranks - 1, ranks)
        if (allowance < 0 or _bytes(weight) > SMALL_WEIGHT_BYTES) and len(_shape(weight)) > 1:
            chosen[weight] = (
                ungrouped_weights[weight].dims[weight]
                if weight in ungrouped_weights
                else _cheapest_dimension(weight)
            )
    return {
        nodes[weight]: dim for weight, dim in chosen.items() if dim is not None and nodes[weight] not in given
    }


def _is_worth_splitting(family: Family) -> bool:
    return sum(len(_shape(weight)) > 1 for weight in family.dims) > 1


def _shape(value: Value) -> Shape:
    op = value.producer
    return op.rule.results[value.number].shape if op.rule else shape_of(value_of(op.node))


def _bytes(value: Value) -> int:
    return nominal(product(_shape(value))) * value.itemsize


def _families(weights: list[Value]) -> list[Family]:
    seen: set[DimRef] = set()
    seeds = (
        DimRef(w, dim, size) for w in weights if len(_shape(w)) > 1 for dim, size in enumerate(_shape(w))
    )
    is_weight = set(weights)
    return [_follow(seed, is_weight, seen) for seed in seeds if seed.period > 1 and seed not in seen]


def _follow(seed: DimRef, weights: set[Value], seen: set[DimRef]) -> Family:
    family, stack, priced = Family(), [seed], set()
    seen.add(seed)

    def pay(value: Value, collective: int) -> None:
        family.price += 0 if (value, collective) in priced else collective * _bytes(value)
        priced.add((value, collective))

    while stack:
        value, dim, _ = strand = stack.pop()
        if value in weights:
            family.is_usable &= family.dims.setdefault(value, dim) == dim
        for op, port in (*value.uses, (value.producer, len(value.producer.operands) + value.number)):
            found = _factor_of(op, port, strand)
            if found is None or op.rule is None:
                if port < len(op.operands):
                    pay(value, GATHER)
                    family.is_usable &= _behind_views(value) not in weights
                continue
            for neighbour in _strands_of(op, *found):
                if neighbour not in seen:
                    seen.add(neighbour)
                    stack.append(neighbour)
            for result, labels in zip(op.results, op.rule.results, strict=True):
                if labels.dims is not None and found[0] not in labels.factors:
                    pay(result, ALL_REDUCE)
    return family


def _factor_of(op: Op, port: int, strand: DimRef) -> tuple[int, Size] | None:
    """The factor that a strand is to an op, and the strand's period within it."""
    dims = (*op.rule.operands, *op.rule.results)[port].dims if op.rule else None
    if op.rule is None or dims is None:
        return None
    dim = dims[strand.dim]
    for factor, stride in dim.strides(op.rule.sizes):
        period = divide(strand.period, stride)
        if period is not None and period != 1 and op.rule.sizes[factor] != 1:
            if dim.window and period == dim.window[1] - dim.window[0]:
                period = op.rule.sizes[factor]  # each window of a packed dimension is split alike
            return None if factor in op.rule.whole else (factor, period)
    return None


def _strands_of(op: Op, factor: int, period: Size) -> Iterator[DimRef]:
    assert op.rule is not None
    for value, port in zip((*op.operands, *op.results), (*op.rule.operands, *op.rule.results), strict=True):
        for number, dim in enumerate(port.dims or ()):
            for stride in (stride for found, stride in dim.strides(op.rule.sizes) if found == factor):
                spans_windows = dim.window and period == op.rule.sizes[factor]
                yield DimRef(value, number, port.shape[number] if spans_windows else period * stride)


def _behind_views(value: Value) -> Value:
    while len(value.producer.operands) == 1 and value.producer.rule and not value.producer.rule.reduced:
        value = value.producer.operands[0]
    return value


def _cheapest_dimension(weight: Value) -> int:
    """For a weight that is split alone: by what its first use then costs, and then the longest."""
    shape = _shape(weight)
    dims = [dim for dim, size in enumerate(shape) if size > 1] or [0]
    return min(dims, key=lambda dim: (_first_price(DimRef(weight, dim, shape[dim])), -shape[dim]))


def _first_price(strand: DimRef) -> int:
    prices = [GATHER]
    for op, port in strand.value.uses:
        found = _factor_of(op, port, strand)
        if found is None or op.rule is None:
            prices.append(ANCHOR)
        elif found[0] in op.rule.reduced:
            prices.append(ALL_REDUCE)
        elif len(op.operands) == 1:
            prices += [_first_price(s) for s in _strands_of(op, *found) if s.value in op.results]
    return max(prices)
