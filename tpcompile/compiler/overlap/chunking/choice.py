"""Decides whether to cut the tokens into parts, along which dimension, and into how many."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from tpcompile.api.report import Note
from tpcompile.compiler.cost.machine import Machine, machine_of
from tpcompile.compiler.ir.node import move_of
from tpcompile.compiler.ir.ops import communicates
from tpcompile.compiler.ir.program import Program

from .estimate import estimate
from .pieces import Piece, pieces_of
from .regions import Region, find_regions
from .rewrite import rewrite

PARTS = (2, 4, 8)
LEAST_GAIN = 0.05  # the model is no more exact than this
LEAST_FURTHER_GAIN = 0.015  # twice the parts take twice as long to compile


class _Candidate(NamedTuple):
    seconds: float
    pieces: list[Piece]


def chunk(program: Program) -> None:
    moves = [node for node in program.graph.nodes if communicates(node)]
    if program.options.overlap and moves and (reason := _chunk_or_decline(program, moves)):
        largest = max(moves, key=lambda node: move_of(node).step.source.nominal_elements)
        program.result.declined.append(Note("overlap", reason, move_of(largest).source))


def _chunk_or_decline(program: Program, moves: list[fx.Node]) -> str | None:
    machine, is_forced = machine_of(program), program.options.overlap == "always"
    axes = {move_of(node).axis for node in moves}
    in_kernels = program.kernel_axes & program.sequence_axes if program.options.transport == "peer" else set()
    if not is_forced and axes <= program.peer_axes | in_kernels:
        return "the collectives go through peer memory, where cutting the tokens into parts gains nothing"
    if not is_forced and all(machine.links[axis].load >= 1 for axis in axes):
        return f"by {machine.origin}, the collectives keep the cores busy, so nothing can run beside them"
    if program.is_adopted and not program.dtensors.ranks_are_alike:
        return "the model's shards are not known to be equally large, so the ranks might cut it differently"
    batch, sequence = (find_regions(program.graph, outermost) for outermost in (True, False))
    if not batch and not sequence:
        return "no collective has two or more tokens to a rank that a product treats one by one"
    are_alike = [region.ops for region in batch] == [region.ops for region in sequence]
    choices = [batch] if are_alike else [regions for regions in (batch, sequence) if regions]
    best = _best(_best(_candidates(program.graph, regions, machine)) for regions in choices)
    if not is_forced:
        as_it_is = estimate(pieces_of(program.graph, [], 1), machine).total
        if best.seconds > as_it_is * (1 - LEAST_GAIN):
            return (
                f"by {machine.origin}, the graph takes {as_it_is * 1e3:.3g} ms as it is and "
                f"{best.seconds * 1e3:.3g} ms in parts; overlap='always' cuts it anyway"
            )
    rewrite(program, best.pieces)
    return None


def _candidates(graph: fx.Graph, regions: list[Region], machine: Machine) -> Iterator[_Candidate]:
    most = max(region.tokens.most_parts for region in regions)
    for parts in dict.fromkeys(min(parts, most) for parts in PARTS):
        pieces = pieces_of(graph, regions, parts)
        yield _Candidate(estimate(pieces, machine).total, pieces)


def _best(candidates: Iterator[_Candidate]) -> _Candidate:
    """The candidates come simplest first. Takes the next one only for as long as it is clearly faster."""
    best = next(candidates)
    for candidate in candidates:
        if candidate.seconds > best.seconds * (1 - LEAST_FURTHER_GAIN):
            break
        best = candidate
    return best
