"""Checks each value that the ranks computed against the same op on full tensors.

The op is given the operands that the ranks themselves computed. So errors do not add up from op to op, and
an op is blamed only for its own error.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from tpcompile.api.report import Phase
from tpcompile.compiler.ir.node import info, layout_of
from tpcompile.compiler.ir.program import is_tensor, phase_of, value_of
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS
from tpcompile.shards import Rank
from tpcompile.testing.simulation import World

from .assembly import Assembled, assemble, holders_of
from .reference import OpGroup, is_given, maker_of
from .rounding import Mismatch, compare, same, widened
from .watch import Label, Sighting, WatchedCall, WatchedGraph, position_of

SAMPLES = 8
_VALUES_KEPT = 32
_time = operator.attrgetter("time")


class Difference(NamedTuple):
    time: int
    phase: Phase
    group: OpGroup
    kernels: tuple[str, ...]
    ranks: list[int]
    mismatch: Mismatch


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)  # in the order in which they arose
    values: Counter[str] = field(default_factory=Counter)  # compared, by phase
    kernels: set[str] = field(default_factory=set)  # whose results were among them
    unchecked: dict[str, str] = field(default_factory=dict)  # ops, and why


def check_ops(graphs: list[WatchedGraph], runs: Mapping[int, list[WatchedCall]]) -> Findings:
    """`graphs` are one rank's, and `runs` all ranks', by rank."""
    findings = Findings()
    with torch.no_grad():
        for calls in zip(*runs.values(), strict=True):
            _Checker(graphs[calls[0].graph], dict(zip(runs, calls, strict=True)), findings).check()
    findings.differences.sort(key=_time)
    return findings


class _Version(NamedTuple):
    """A value has several if replicas differ, or if it was recomputed in backward."""

    full: Assembled
    sightings: list[Sighting]


class _Checker:
    def __init__(self, graph: WatchedGraph, runs: dict[int, WatchedCall], findings: Findings) -> None:
        first = next(iter(runs.values()))
        self.graph, self.findings, self.scalars = graph, findings, first.scalars
        self.world = World(first.coordinate, first.sizes)
        self.ranks = [next(r for r in runs if runs[r].coordinate == x.coordinate) for x in self.world.ranks]
        self.runs = [runs[rank] for rank in self.ranks]
        self.versions = functools.lru_cache(_VALUES_KEPT)(self._versions)
        self.generator = torch.Generator().manual_seed(0)

    def check(self) -> None:
        shards = self._stored_shards()
        wrong: dict[fx.Node, int] = {}  # with the number of versions of each
        for node in self.graph.nodes:
            versions = [] if node in shards else self.versions(node)
            if versions and (difference := self._check(node, versions)):
                wrong[node] = len(versions)
                # If a wrong operand has several versions, this op may have read another one than the check
                # used. Its difference is then only a consequence, and is not reported.
                if not any(max(wrong[x], wrong[node]) > 1 for x in difference.group.inputs if x in wrong):
                    self.findings.differences.append(difference)

    def _check(self, node: fx.Node, versions: list[_Version]) -> Difference | None:
        given = is_given(node)
        group = OpGroup([node], {}) if given else OpGroup.ending_in(node, self._known)
        try:
            one_device = versions[0].full.value if given else group.as_on_one_device()
        except Exception as error:
            self.findings.unchecked[str(maker_of(node).target)] = str(error).partition("\n")[0]
            return None
        self.findings.values[phase_of(node)] += not given
        # Where ranks fuse differently, a kernel's result may have been seen on some only.
        on_the_way = [each for op in group.ops[:-1] for each in self._sightings(op)]
        for full, sightings in versions:
            kernels = tuple(dict.fromkeys(x for each in (*on_the_way, *sightings) for x in each.kernels))
            self.findings.kernels.update(kernels)
            if not same(full.value, one_device):
                exact = widened(one_device) if given else group.in_float64()
                samples = () if given else itertools.chain([one_device], self._samples(group))
                if mismatch := compare(full.value, exact, one_device, samples, full.scale):
                    places = holders_of(self.world, info(node).layout, full, mismatch.wrong)
                    ranks, last = [self.ranks[place] for place in places], max(sightings, key=_time)
                    group = group._replace(inputs=dict.fromkeys(group.inputs))
                    return Difference(last.time, last.phase, group, kernels, ranks, mismatch)
        return None

    def _samples(self, group: OpGroup) -> Iterator[torch.Tensor]:
        for _ in range(SAMPLES):
            try:
                yield group.with_random_rounding(self.generator)
            except (IndexError, RuntimeError):  # a float that became an index has left its range
                continue

    def _known(self, node: fx.Node) -> Any:
        if versions := self.versions(node):
            return versions[0].full
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.graph.constants)
            return Assembled(constant) if is_tensor(node) else constant
        size = value_of(node)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= self.world.lengths.keys():
            return self.world.size(size.node.expr)
        return self.scalars.get(position_of(node))

    def _labels(self, node: fx.Node) -> list[list[Label]]:
        """A value may have been recorded in parts of the tokens, in one piece, or both."""
        place = position_of(node)
        chunks = self.graph.chunks.get(place)
        return [*([[Label(place, part) for part in range(chunks.parts)]] if chunks else []), [Label(place)]]

    def _sightings(self, node: fx.Node) -> list[Sighting]:
        labels = itertools.chain(*self._labels(node))
        return [each for label in labels for run in self.runs for each in run.seen.get(label, ())]

    def _versions(self, node: fx.Node) -> list[_Version]:
        """Every version of the value that the ranks held: none if one of them fused it away."""
        found = []
        for labels in self._labels(node):
            seen = [[run.seen.get(label, []) for label in labels] for run in self.runs]
            for repeat in range(max(map(len, itertools.chain(*seen)))):
                held = [[each[: repeat + 1][-1] for each in parts if each] for parts in seen]
                shards = [self._shard(node, labels, *x) for x in zip(held, self.world.ranks, strict=True)]
                if len(complete := [x for x in shards if x is not None]) == len(shards):
                    copies = assemble(self.world, info(node).layout, complete)
                    found += [_Version(full, list(itertools.chain(*held))) for full in copies]
        return found

    def _shard(
        self, node: fx.Node, labels: list[Label], parts: list[Sighting], rank: Rank
    ) -> torch.Tensor | None:
        layout, like = info(node).layout, value_of(node)
        if layout and layout.splits and 0 in rank.shape(layout):
            return torch.empty(rank.shape(layout), dtype=like.dtype, device=like.device)
        if len(parts) < len(labels):
            return None
        if labels[0].part is None:
            return parts[0].shard
        return self.graph.chunks[labels[0].value].join([x.shard for x in parts], layout_of(node), rank)

    def _stored_shards(self) -> set[fx.Node]:
        """Before `from_shards` and after `to_shards`, values differ by rank though they have no layout."""
        gathered: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            if node.target is FROM_SHARDS or (node in gathered and node.target is not TO_SHARDS):
                gathered.update(node.all_input_nodes)
        shards: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node.op == "placeholder":
                is_shard = node in gathered and len(self.versions(node)) > 1
            else:
                is_shard = node.target is not FROM_SHARDS and not shards.isdisjoint(node.all_input_nodes)
            if is_shard or node.target is TO_SHARDS:
                shards.add(node)
        return shards
