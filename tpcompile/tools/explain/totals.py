"""Adds up the time, the memory and the transfers of the graphs that one step runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpcompile.api.plan import with_stars
from tpcompile.api.report import Report

from .dry_run import Graph
from .memory import Use, in_sequence, use_of
from .transfers import Transfer


class Time(NamedTuple):
    """Estimates, in seconds. `exposed` is the part of `communication` that adds to `compute`."""

    step: float
    compute: float
    communication: float
    exposed: float


class StepTotals(NamedTuple):
    reports: list[Report]
    calls: list[int]  # how often a step runs each report's graph
    transfers: Counter[Transfer]
    use: Use
    # By `("compute", module)`, `("communication", axis)` and `("exposed", axis)`
    seconds: Counter[tuple[str, str]]
    # For each report, the numbers of the collectives of weights, each with the size of a full bucket
    weight_limits: list[dict[int, int]]

    @property
    def time(self) -> Time:
        compute, communication, exposed = (
            sum(seconds for (each, _), seconds in self.seconds.items() if each == kind)
            for kind in Time._fields[1:]
        )
        return Time(compute + exposed, compute, communication, exposed)


def totals_of(calls: Sequence[Graph], fuses: bool) -> StepTotals:
    """`fuses` says whether Inductor will fuse element-wise ops, whose results then take no memory."""
    counts = Counter(calls)
    uses = {graph: use_of(graph.halves, graph.parameters, fuses, graph is not calls[0]) for graph in counts}
    seconds: Counter[tuple[str, str]] = Counter()
    for graph, count in counts.items():
        for key, each in _seconds(graph):
            seconds[key] += each * count  # type: ignore[assignment]
    transfers = Counter(x._replace(name=with_stars(x.name)) for graph in calls for x in graph.transfers)
    use = in_sequence([uses[graph] for graph in calls])
    reports, limits = [graph.report for graph in counts], list(map(_weight_limits, counts))
    return StepTotals(reports, list(counts.values()), transfers, use, seconds, limits)


def _weight_limits(graph: Graph) -> dict[int, int]:
    planned = (each for each in graph.result.plan.collectives if each.is_weight and graph.bucket_bytes)
    return {each.number: graph.bucket_bytes * (2 if each.is_widened else 1) for each in planned}


def _seconds(graph: Graph) -> Iterator[tuple[tuple[str, str], float]]:
    for phase, spans in graph.timelines.items():
        nodes = graph.nodes_after(f"overlap_{phase}")
        axes = {span.node: span.axis for span in spans if span.kind == "communication"}
        for span in spans:
            node, seconds = nodes[span.node], span.end - span.start
            if span.kind == "communication":
                yield ("communication", span.axis), seconds
            elif span.kind == "wait":
                yield ("exposed", axes.get(node.name) or axes[node.inputs[0]]), seconds
            else:
                yield ("compute", with_stars(node.module)), seconds
