"""Finds the rows of each split weight that a rank computes with, so that it can store just those.

`infer.py` chooses a weight's dimension. Here the rules are followed from that dimension again, this time
with exact indices. Take 4 query heads and 2 KV heads of 16 features, and a fused QKV weight. The 64 columns
of the output projection lead to the 4 heads, then to the 2 KV heads, and through the `split` to the rows
0:64, 64:96 and 96:128. The greatest common divisor of those lengths is 2. So each of these sections has 2
units, and a rank that holds the same units of all needs nothing from another.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from tpcompile.layout.sections import Section, Sections
from tpcompile.rules.rule import Dim

from .dataflow import Dataflow, Op, OpResult
from .infer import shape_of_value

_MOST_SECTIONS = 64


class Run(NamedTuple):
    """Of each `period` indices, the ranks share out those from `start` to `stop`."""

    period: int
    start: int
    stop: int

    def within(self, size: int) -> list[tuple[int, int]]:
        return [(first + self.start, first + self.stop) for first in range(0, size, self.period)]


class RunRef(NamedTuple):
    value: OpResult
    dim: int
    run: Run


@dataclass
class _Group:
    """Runs that a rank needs the same share of."""

    refs: dict[RunRef, None] = field(default_factory=dict)
    # Where a run was cut in parts, as a fused weight's rows are. Each part starts a group of its own.
    parts: list[RunRef] = field(default_factory=list)
    is_summed: bool = False  # it ends in a product that sums over it, as heads do in the output projection


class Placed(NamedTuple):
    dim: int
    sections: Sections


def find_sections(
    flow: Dataflow, split: Mapping[fx.Node, int], caches: list[fx.Node], ranks: int
) -> dict[fx.Node, Placed]:
    """For the `split` weights that are not shared out index by index, and for the `caches` they fill."""
    dims = {flow.values[node]: dim for node, dim in split.items()}
    nodes = {flow.values[node]: node for node in (*split, *caches)}
    found: dict[OpResult, dict[tuple[int, int], int]] = defaultdict(dict)  # the units of each section
    for group in _groups(dims):
        stored = [ref for ref in group.refs if ref.value in nodes]
        units, is_whole = _units(group, ranks)
        stored = [ref for ref in stored if ref.value in dims or is_whole]
        sections = [(x.value, edges) for x in stored for edges in x.run.within(_size(x))]
        fits = all(dims.get(ref.value, ref.dim) == ref.dim for ref in stored)
        is_plain = all(ref.run.stop - ref.run.start == _size(ref) == units for ref in stored)
        if fits and _are_apart(found, sections) and _has_one_dim_each(stored):
            dims |= {ref.value: ref.dim for ref in stored}
            for value, (start, stop) in sections:
                count = stop - start if (stop - start) % units else units
                found[value][start, stop] = 0 if is_plain and nodes[value] in split else count
    return {
        nodes[value]: Placed(dims[value], _with_gaps(units, shape_of_value(value)[dims[value]]))
        for value, units in found.items()
        if units and all(units.values())
    }


def _size(ref: RunRef) -> int:
    return int(shape_of_value(ref.value)[ref.dim])


def _groups(dims: Mapping[OpResult, int]) -> list[_Group]:
    """Those that join several matrices. Heads, with fewer sections, come before their features."""
    sizes = {value: shape_of_value(value)[dim] for value, dim in dims.items()}
    seeds = [RunRef(value, dims[value], Run(size, 0, size)) for value, size in sizes.items() if size > 1]
    seen, groups = set[RunRef](), []
    for seed in seeds:
        if seed not in seen:
            group = _follow(seed)
            seen.update(group.refs)
            seeds += group.parts
            matrices = [x for x in group.refs if x.value in dims and len(shape_of_value(x.value)) > 1]
            if len({x.value for x in matrices}) > 1 and not group.parts:
                counts = Counter(x.value for x in matrices for _ in x.run.within(_size(x)))
                groups.append(((not group.is_summed, max(counts.values()), -len(counts)), group))
    return [group for _, group in sorted(groups, key=lambda pair: pair[0])]


def _units(group: _Group, ranks: int) -> tuple[int, bool]:
    """How many units each section has, and whether the ranks then need nothing from each other.

    If whole KV heads would leave half of the ranks idle, the units are query heads, or else single rows.
    """
    lengths = sorted({ref.run.stop - ref.run.start for ref in group.refs})
    if 2 * (units := math.gcd(*lengths)) > ranks:
        return units, True
    return next((n for n in lengths if n >= ranks and ranks % units == 0), lengths[-1]), False


def _are_apart(
    found: Mapping[OpResult, Mapping[tuple[int, int], int]], new: list[tuple[OpResult, tuple[int, int]]]
) -> bool:
    edges: dict[OpResult, set[tuple[int, int]]] = defaultdict(set)
    for value, section in new:
        if section in found.get(value, ()):
            return False
        edges[value].add(section)
    ordered = [sorted({*sections, *found.get(value, ())}) for value, sections in edges.items()]
    are_few = all(len(sections) <= _MOST_SECTIONS for sections in ordered)
    return are_few and all(a[1] <= b[0] for sections in ordered for a, b in itertools.pairwise(sections))


def _has_one_dim_each(refs: list[RunRef]) -> bool:
    return len({(ref.value, ref.dim) for ref in refs}) == len({ref.value for ref in refs})


def _with_gaps(units: Mapping[tuple[int, int], int], size: int) -> Sections:
    """Rows that no group reaches, such as those of a single KV head, are shared out one by one."""
    pairs = itertools.pairwise(sorted({0, size, *itertools.chain(*units)}))
    counts = ((units.get((start, stop), stop - start), stop - start) for start, stop in pairs)
    return tuple(Section(count, length // count) for count, length in counts)


def _follow(seed: RunRef) -> _Group:
    group, stack = _Group({seed: None}), [seed]
    while stack:
        value, dim, run = stack.pop()
        for op, port in (*value.uses, (value.producer, len(value.producer.operands) + value.number)):
            for factor, on_factor in _on_factors(op, port, dim, run):
                group.is_summed |= bool(op.rule and op.rule.is_contraction and factor in op.rule.reduced)
                for ref in _on_ports(op, factor, on_factor, group.parts):
                    if ref not in group.refs:
                        group.refs[ref] = None
                        stack.append(ref)
    return group


def _on_factors(op: Op, port: int, number: int, run: Run) -> Iterator[tuple[int, Run]]:
    """`run`, on a factor of the op. Nothing, if the op cannot split its port that way."""
    dims = (*op.rule.operands, *op.rule.results)[port].dims if op.rule else None
    if op.rule is None or dims is None or not _is_static(op, dim := dims[number]):
        return
    factor, stride = next(((f, n) for f, n in dim.strides(op.rule.sizes) if n < run.period), (None, 1))
    if factor is None or factor in op.rule.whole or any(edge % stride for edge in run):
        return
    size = op.rule.sizes[factor]
    if dim.window is None:
        if size % (run.period // stride) == 0:
            yield factor, Run(*(edge // stride for edge in run))
    elif len(sections := run.within(dim.window[1] - dim.window[0])) <= _MOST_SECTIONS:
        yield from ((factor, Run(size, dim.window[0] + a, dim.window[0] + b)) for a, b in sections)


def _on_ports(op: Op, factor: int, run: Run, parts: list[RunRef]) -> Iterator[RunRef]:
    """The inverse of `_on_factors`, for all of the op's ports. Windows that cut the run go to `parts`."""
    assert op.rule is not None
    for value, port in zip((*op.operands, *op.results), (*op.rule.operands, *op.rule.results), strict=True):
        for number, dim in enumerate(port.dims or ()):
            if factor not in dim.factors or not _is_static(op, dim):
                continue
            if dim.window is None:
                stride = dict(dim.strides(op.rule.sizes))[factor]
                yield RunRef(value, number, Run(*(edge * stride for edge in run)))
                continue
            first, last = dim.window
            for start, stop in run.within(op.rule.sizes[factor]):
                if first <= start and stop <= last:
                    yield RunRef(value, number, Run(last - first, start - first, stop - first))
                elif start < last and first < stop:
                    parts.append(RunRef(value, number, Run(last - first, 0, last - first)))


def _is_static(op: Op, dim: Dim) -> bool:
    return op.rule is not None and all(isinstance(op.rule.sizes[factor], int) for factor in dim.factors)
