"""What each planned collective carries, before any is split into parts or put in a bucket."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from torch import fx

from tpcompile.compiler.ir.node import info, move_of, set_info
from tpcompile.compiler.ir.ops import communicates
from tpcompile.compiler.ir.plan import CollectivePlan
from tpcompile.compiler.ir.program import arg, phase_of, value_of
from tpcompile.compiler.ir.source import module_of, source_line
from tpcompile.compiler.lowering.causes import maker_of, reader_of
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

Payload = Literal["weight", "gradient", "output", "activation", "routed"]


class ParameterInput(NamedTuple):
    """A parameter that a graph reads."""

    name: str
    is_trained: bool


class Transfer(NamedTuple):
    kind: str
    axis: str
    bytes: int
    payload: Payload
    name: str  # of the parameter, or of the module that made the value
    source: str
    reader: tuple[str, str]  # the op that needs the result, and its source line, as in a fallback's `Note`


def transfers_in(graph: fx.Graph, parameters: Mapping[str, ParameterInput]) -> Iterator[Transfer]:
    """Numbers the results of the moves, by which `repeats_in` knows them later."""
    for number, node in enumerate(filter(communicates, graph.nodes)):
        (move,), (result,) = info(node).moves, node.users
        set_info(result, position=number)
        step, made, read = move.step, maker_of(node, move.axis), reader_of([node])
        payload, name = _payload(node, made, read), module_of(made)
        if _is_weight(made, FROM_SHARDS) and (parameter := parameters.get(maker_of(arg(made, 0), None).name)):
            name = parameter.name
        share = max(step.source.largest_share, step.target.largest_share)
        size = round(share * step.source.nominal_elements) * value_of(node)[0].element_size()
        reader = str(read.target), source_line(read)
        yield Transfer(step.kind, move.axis.name, size, payload, name, move.source, reader)


def repeats_in(graph: fx.Graph, transfers: Sequence[Transfer]) -> list[Transfer]:
    """Those of `transfers` that backward runs again."""
    repeated = (
        node for node in graph.nodes if info(node).repeat_order is not None and not move_of(node).routing
    )
    numbers = {info(result).position for node in repeated for result in node.users}
    return [each for number, each in enumerate(transfers) if number in numbers]


def routed_transfers(plan: CollectivePlan) -> list[Transfer]:
    """Those to and from the experts, at the sizes that even routing would give them."""
    routed = (each for each in plan.collectives if each.is_routed)
    return [Transfer(x.kind, x.axis.name, x.bytes, "routed", "", x.source, ("", "")) for x in routed]


def _payload(node: fx.Node, made: fx.Node, read: fx.Node) -> Payload:
    if move_of(node).cargo == "weight":
        return "gradient" if move_of(node).step.reduces else "weight"
    if _is_weight(made, FROM_SHARDS):
        return "weight"
    if read.op == "output" and phase_of(node) == "forward":
        return "output"
    return "gradient" if read.op == "output" or _is_weight(read, TO_SHARDS) else "activation"


def _is_weight(node: fx.Node, boundary: object) -> bool:
    return node.target is boundary and annotation_of(arg(node, 1)).kind == "weight"
