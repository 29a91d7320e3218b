"""Chooses the dimension to split in each weight, from a forward graph and no names.

Splitting one dimension of a weight splits others with it: a query projection's rows are the heads, which are
also the key projection's rows and the output projection's columns. Following the rules from a weight finds
such a family, and it costs the collectives at its edges. Families are taken in the order of their cost per
byte of weights that they split.

In `down(relu(up(x)))`, the rows of `up` and the columns of `down` are a family, which costs an all-reduce of
the result. The columns of `up` are another, which costs an all-reduce of the hidden layer and splits less.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from torch import fx

from tpcompile.layout import Shape, Size
from tpcompile.layout.sizes import divide, nominal, product
from tpcompile.rules import shape_of

from ..cost.layouts import LINK_LATENCY, RESIDENT_PENALTY, collective_nanoseconds
from ..ir.program import value_of
from .dataflow import Dataflow, Op, OpResult, read_dataflow
from .latents import down_projections

# Small weights of no family stay replicated while they add less than this to a rank's ideal share.
REPLICATED_ALLOWANCE = Fraction(2, 100)
SMALL_WEIGHT_BYTES = 16 << 20
OBSTACLE_ALLOWANCE = Fraction(2, 100)  # of a family's bytes
# Families are compared as on one host of GPUs, so that they rank alike on every mesh.
REFERENCE_RANKS = 8

Chosen: TypeAlias = dict[OpResult, int | None]  # the dimension to split, or None for a whole weight


class DimRef(NamedTuple):
    """A way to split a dimension of a tensor: each run of `period` indices is shared out among the ranks.

    With 2 sequences and 4 heads of 16 features, splitting the heads is period 64 in the last dimension of
    `[2, length, 64]`, period 4 in the second of `[2, 4, length, 16]`, and also period 4 in the first of
    `[8, length, 16]`. There, period 8 would split the sequences.
    """

    value: OpResult
    dim: int
    period: Size


@dataclass
class Family:
    dims: dict[OpResult, int] = field(default_factory=dict)  # of the weights
    collectives: set[tuple[str, OpResult]] = field(default_factory=set)  # each kind, with its tensor
    obstacles: set[OpResult] = field(default_factory=set)  # the weights that it would split twice, or gather

    @property
    def is_usable(self) -> bool:
        """Small obstacles stay whole, such as a gate that maps the heads' values to a number a head."""
        return sum(map(_bytes, self.obstacles)) <= OBSTACLE_ALLOWANCE * sum(map(_bytes, self.dims))

    @property
    def cost(self) -> int:
        return sum(_transfer_cost(kind, _bytes(value)) for kind, value in self.collectives)


def _transfer_cost(kind: str, size: int) -> int:
    """Without the latency, which would weigh more with the example's few tokens than with a real batch."""
    return round(collective_nanoseconds(kind, REFERENCE_RANKS, size)) - LINK_LATENCY


def choose_split_dimensions(
    graph: fx.Graph | Dataflow, weights: list[fx.Node], given: dict[fx.Node, int | None], ranks: int
) -> dict[fx.Node, int]:
    """The dimension of each weight to split besides those `given`, where None means replicated."""
    flow = graph if isinstance(graph, Dataflow) else read_dataflow(graph)
    nodes = {flow.values[node]: node for node in weights}
    chosen = {flow.values[node]: dim for node, dim in given.items()}
    families = _families(list(nodes))
    chosen, stragglers = _take_families(families, chosen)
    settled = {weight: chosen[weight] for weight in chosen.keys() - set[OpResult]().union(*stragglers)}
    latents = set(down_projections(flow, nodes, settled))
    # A bias stays whole with its matrix.
    chosen |= dict.fromkeys(latents.union(*(each for each in stragglers if each & latents)))
    # For a weight that is a family by itself, the dimension of the cheapest such family.
    alone = [family for family in families if family.is_usable and len(family.dims) == 1]
    ungrouped = {weight: dim for f in sorted(alone, key=lambda f: -f.cost) for weight, dim in f.dims.items()}
    left = [weight for weight in nodes if weight not in chosen]
    for weight in _past_allowance(left, sum(map(_bytes, nodes)), ranks):
        chosen[weight] = ungrouped[weight] if weight in ungrouped else _cheapest_dimension(weight)
    return {
        nodes[weight]: dim for weight, dim in chosen.items() if dim is not None and nodes[weight] not in given
    }


def _take_families(families: list[Family], chosen: Chosen) -> tuple[Chosen, list[set[OpResult]]]:
    """Also returns the stragglers: the weights that each family adds after a cheaper one took its others.

    A single KV head's projection is one. It shares only a head's features with the queries, and they are
    split by head already.
    """
    taken, stragglers = set[OpResult](), []
    for family in sorted(families, key=lambda f: Fraction(f.cost, sum(map(_bytes, f.dims)) or 1)):
        fits = all(chosen.get(weight) in (None, dim) for weight, dim in family.dims.items())
        if fits and family.is_usable and _count_matrices(family) > 1:
            if not taken.isdisjoint(family.dims):
                stragglers.append(family.dims.keys() - chosen.keys())
            taken.update(family.dims)
            chosen = family.dims | dict.fromkeys(family.obstacles) | chosen
    return chosen, stragglers


def _past_allowance(weights: list[OpResult], model_bytes: int, ranks: int) -> Iterator[OpResult]:
    """The matrices that cannot stay whole. Those of one size go together, so equal layers get equal plans."""
    allowance = REPLICATED_ALLOWANCE * model_bytes / ranks
    for size, group in itertools.groupby(sorted(weights, key=_bytes), _bytes):
        equal = list(group)
        allowance -= size * len(equal) * Fraction(ranks - 1, ranks)
        if allowance < 0 or size > SMALL_WEIGHT_BYTES:
            yield from (weight for weight in equal if len(shape_of_value(weight)) > 1)


def _count_matrices(family: Family) -> int:
    """Without the scales of a quantized weight, which are a column or a thousandth of it."""
    sizes = [_bytes(weight) for weight in family.dims if sum(n != 1 for n in shape_of_value(weight)) > 1]
    return sum(1024 * size > max(sizes) for size in sizes)


def shape_of_value(value: OpResult) -> Shape:
    op = value.producer
    return op.rule.results[value.number].shape if op.rule else shape_of(value_of(op.node))


def _bytes(value: OpResult) -> int:
    return nominal(product(shape_of_value(value))) * value.itemsize


def _families(weights: list[OpResult]) -> list[Family]:
    seen: set[DimRef] = set()
    seeds = (
        DimRef(w, dim, size)
        for w in weights
        if len(shape_of_value(w)) > 1
        for dim, size in enumerate(shape_of_value(w))
    )
    is_weight = set(weights)
    return [_follow(seed, is_weight, seen) for seed in seeds if seed.period > 1 and seed not in seen]


def _follow(seed: DimRef, weights: set[OpResult], seen: set[DimRef]) -> Family:
    """The family of `seed`. Adds its members to `seen`."""
    family, stack = Family(), [seed]
    seen.add(seed)
    while stack:
        value, dim, _ = ref = stack.pop()
        if value in weights and family.dims.setdefault(value, dim) != dim:
            family.obstacles.add(value)
        for op, port in (*value.uses, (value.producer, len(value.producer.operands) + value.number)):
            found = _factor_of(op, port, ref)
            if found is None or op.rule is None:
                if port < len(op.operands):
                    family.collectives.add(("all_gather", value))
                    family.obstacles |= weights & {_behind_views(value)}
                continue
            for neighbour in _refs_of(op, *found):
                if neighbour not in seen:
                    seen.add(neighbour)
                    stack.append(neighbour)
            for result, labels in zip(op.results, op.rule.results, strict=True):
                if labels.dims is not None and found[0] not in labels.factors:
                    family.collectives.add(("all_reduce", result))
    return family


def _factor_of(op: Op, port: int, ref: DimRef) -> tuple[int, Size] | None:
    """The factor of the op that `ref` splits, and the period within it. None if the op cannot split it."""
    dims = (*op.rule.operands, *op.rule.results)[port].dims if op.rule else None
    if op.rule is None or dims is None:
        return None
    dim = dims[ref.dim]
    for factor, stride in dim.strides(op.rule.sizes):
        period = divide(ref.period, stride)
        if period is not None and period != 1 and op.rule.sizes[factor] != 1:
            if dim.window and period == dim.window[1] - dim.window[0]:
                period = op.rule.sizes[factor]  # each window of a packed dimension is split alike
            # Unbounded, a period could grow with each round through reshapes that share only some factors.
            period = min(period, op.rule.sizes[factor], key=nominal)
            return None if factor in op.rule.whole else (factor, period)
    return None


def _refs_of(op: Op, factor: int, period: Size) -> Iterator[DimRef]:
    """The inverse of `_factor_of`, for all of the op's ports."""
    assert op.rule is not None
    for value, port in zip((*op.operands, *op.results), (*op.rule.operands, *op.rule.results), strict=True):
        for number, dim in enumerate(port.dims or ()):
            for stride in (stride for found, stride in dim.strides(op.rule.sizes) if found == factor):
                spans_windows = dim.window and period == op.rule.sizes[factor]
                yield DimRef(value, number, port.shape[number] if spans_windows else period * stride)


def _behind_views(value: OpResult) -> OpResult:
    while len(value.producer.operands) == 1 and value.producer.rule and not value.producer.rule.reduced:
        value = value.producer.operands[0]
    return value


def _cheapest_dimension(weight: OpResult) -> int:
    """For a weight of no usable family: by what its first use then costs, and then the longest."""
    shape = shape_of_value(weight)
    dims = [dim for dim, size in enumerate(shape) if size > 1] or [0]
    return min(dims, key=lambda dim: (_first_use_cost(DimRef(weight, dim, shape[dim])), -shape[dim]))


def _first_use_cost(ref: DimRef) -> int:
    """Per byte. At best the op's result is gathered, and at worst the weight itself."""
    costs = [gather := _transfer_cost("all_gather", 1)]
    for op, port in ref.value.uses:
        found = _factor_of(op, port, ref)
        if found is None or op.rule is None:
            costs.append(RESIDENT_PENALTY * gather)
        elif found[0] in op.rule.reduced:
            costs.append(_transfer_cost("all_reduce", 1))
        elif len(op.operands) == 1:
            costs += [_first_use_cost(x) for x in _refs_of(op, *found) if x.value in op.results]
    return max(costs)
