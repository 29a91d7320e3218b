"""Checks each value that the ranks computed against the same op on whole tensors.

The op is given the operands that the ranks themselves computed. So errors do not add up from op to op, and
an op is blamed only for the error that it brings in.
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

from ...passes.program import is_tensor, phase_of, value_of
from ...runtime.boundary import FROM_SHARDS, TO_SHARDS
from ..simulation import World
from .assembly import Whole, assemble, holders_of
from .reference import Region, is_given, maker_of
from .rounding import Mismatch, compare, same, widened
from .watch import Label, Run, Sighting, WatchedGraph

SAMPLES = 8
_WHOLES_KEPT = 32


class Difference(NamedTuple):
    time: int
    region: Region
    kernels: tuple[str, ...]
    ranks: list[int]
    mismatch: Mismatch


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)  # in the order in which they arose
    values: Counter[str] = field(default_factory=Counter)  # compared, by phase
    kernels: set[str] = field(default_factory=set)  # whose results were among them
    unchecked: dict[str, str] = field(default_factory=dict)  # ops, and why


def check_ops(graphs: list[WatchedGraph], runs: Mapping[int, list[Run]]) -> Findings:
    """`graphs` are one rank's, and `runs` all ranks', by rank."""
    findings = Findings()
    with torch.no_grad():
        for together in zip(*runs.values(), strict=True):
            _Checker(graphs[together[0].graph], dict(zip(runs, together, strict=True)), findings).check()
    findings.differences.sort(key=lambda difference: difference.time)
    return findings


class _Checker:
    def __init__(self, graph: WatchedGraph, runs: dict[int, Run], findings: Findings) -> None:
        first = next(iter(runs.values()))
        self.graph, self.findings, self.scalars = graph, findings, first.scalars
        self.world = World(first.coordinate, first.sizes)
        self.ranks = [next(r for r in runs if runs[r].coordinate == x.coordinate) for x in self.world.ranks]
        self.runs = [runs[rank] for rank in self.ranks]
        self.wholes = functools.lru_cache(_WHOLES_KEPT)(self._wholes)
        self.generator = torch.Generator().manual_seed(0)

    def check(self) -> None:
        shards, latest = self._stored_shards(), Counter[str]()
        for node in self.graph.whole:
            if node not in shards and (wholes := self.wholes(node)):
                # A rank's order is its own, so within a half the time is that of the graph.
                latest[phase_of(node)] = max(latest[phase_of(node)], self._sightings(node)[0].time)
                if difference := self._check(node, wholes, latest[phase_of(node)]):
                    self.findings.differences.append(difference)

    def _check(self, node: fx.Node, wholes: list[Whole], time: int) -> Difference | None:
        given = is_given(node)
        region = Region([node], {}) if given else Region.ending_in(node, self._known)
        try:
            plain = wholes[0].value if given else region.plain()
        except Exception as error:
            self.findings.unchecked[str(maker_of(node).target)] = str(error).partition("\n")[0]
            return None
        kernels = tuple(dict.fromkeys(x for op in region.ops for s in self._sightings(op) for x in s.kernels))
        self.findings.values[phase_of(node)] += not given
        self.findings.kernels.update(kernels)
        for whole in (whole for whole in wholes if not same(whole.value, plain)):
            exact = widened(plain) if given else region.exact()
            samples = () if given else itertools.chain([plain], self._samples(region))
            if mismatch := compare(whole.value, exact, plain, samples, whole.scale):
                places = holders_of(self.world, node.meta.get("layout"), whole, mismatch.wrong)
                ranks = [self.ranks[place] for place in places]
                region = region._replace(inputs=dict.fromkeys(region.inputs))
                return Difference(time, region, kernels, ranks, mismatch)
        return None

    def _samples(self, region: Region) -> Iterator[torch.Tensor]:
        for _ in range(SAMPLES):
            try:
                yield region.rounded_afresh(self.generator)
            except (IndexError, RuntimeError):  # a float that became an index has left its range
                continue

    def _known(self, node: fx.Node) -> Any:
        if wholes := self.wholes(node):
            return wholes[0]
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.graph.constants)
            return Whole(constant) if is_tensor(node) else constant
        size = value_of(node)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= self.world.lengths.keys():
            return self.world.size(size.node.expr)
        return self.scalars.get(node.meta["place"])

    def _labels(self, node: fx.Node) -> list[list[Label]]:
        """The value may have been seen whole, in parts, or both."""
        place = node.meta["place"]
        cut = self.graph.cuts.get(place)
        return [*([[Label(place, part) for part in range(cut.parts)]] if cut else []), [Label(place)]]

    def _sightings(self, node: fx.Node) -> list[Sighting]:
        labels = itertools.chain(*self._labels(node))
        return [each for label in labels for run in self.runs for each in run.seen.get(label, ())]

    def _wholes(self, node: fx.Node) -> list[Whole]:
        """Every version of the value that the ranks held: none if one of them fused it away."""
        found = []
        for labels in self._labels(node):
            for repeat in range(max(len(run.seen.get(label, ())) for run in self.runs for label in labels)):
                shards = [self._shard(node, labels, place, repeat) for place in range(len(self.runs))]
                if len(held := [x for x in shards if x is not None]) == len(shards):
                    found += assemble(self.world, node.meta.get("layout"), held)
        return found

    def _shard(self, node: fx.Node, labels: list[Label], place: int, repeat: int) -> torch.Tensor | None:
        seen, rank = [self.runs[place].seen.get(label) for label in labels], self.world.ranks[place]
        parts = [each[min(repeat, len(each) - 1)].shard for each in seen if each]
        layout = node.meta.get("layout")
        if layout and layout.splits and 0 in rank.shape(layout):
            return torch.empty(rank.shape(layout), dtype=value_of(node).dtype, device=value_of(node).device)
        if len(parts) < len(labels):
            return None
        return parts[0] if labels[0].part is None else self.graph.cuts[labels[0].value].join(parts, layout, rank)

    def _stored_shards(self) -> set[fx.Node]:
        """Before `from_shards` and after `to_shards`, values differ by rank though they look whole."""
        gathered: set[fx.Node] = set()
        for node in reversed(self.graph.whole):
            if node.target is FROM_SHARDS or (node in gathered and node.target is not TO_SHARDS):
                gathered.update(node.all_input_nodes)
        shards: set[fx.Node] = set()
        for node in self.graph.whole:
            if node.op == "placeholder":
                is_shard = node in gathered and len(self.wholes(node)) > 1
            else:
                is_shard = node.target is not FROM_SHARDS and not shards.isdisjoint(node.all_input_nodes)
            if is_shard or node.target is TO_SHARDS:
                shards.add(node)
        return shards
