"""Decides whether to cut the tokens into parts, along which dimension, and into how many."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import fx

from tpcompile.api.report import Note, Phase
from tpcompile.layout import Layout
from tpcompile.layout.sizes import nominal

from ...cost.machine import Machine, machine_of
from ...cost.ops import Extent, Item, item_of, tasks_of
from ...ir.node import info, move_of
from ...ir.ops import communicates
from ...ir.program import Program, results_of, value_of
from ..order import StartOrder
from ..timeline import arrange, limits_of
from .pieces import Piece, pieces_of, rewrite
from .regions import Region, find_regions, moved_elements

PARTS = (2, 4, 8)
LEAST_GAIN = 0.05  # the model is no more exact than this
LEAST_FURTHER_GAIN = 0.015  # twice the parts take twice as long to compile


class _Candidate(NamedTuple):
    seconds: float
    pieces: list[Piece]


def chunk(program: Program) -> None:
    moves = [node for node in program.graph.nodes if communicates(node)]
    if program.options.overlap and moves and (reason := _chunk_or_decline(program, moves)):
        largest = max(moves, key=moved_elements)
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
        as_it_is = _estimate(pieces_of(program.graph, [], 1), machine)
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
        yield _Candidate(_estimate(pieces, machine), pieces)


def _best(candidates: Iterator[_Candidate]) -> _Candidate:
    """The candidates come simplest first. Takes the next one only for as long as it is clearly faster."""
    best = next(candidates)
    for candidate in candidates:
        if candidate.seconds > best.seconds * (1 - LEAST_FURTHER_GAIN):
            break
        best = candidate
    return best


def _estimate(pieces: Sequence[Piece], machine: Machine) -> float:
    """In seconds, and only from what all ranks share: full shapes, layouts and the machine."""
    return _estimate_half(pieces, "forward", machine) + _estimate_half(pieces, "backward", machine)


def _estimate_half(pieces: Sequence[Piece], phase: Phase, machine: Machine) -> float:
    *ops, output = pieces
    ops = [piece for piece in ops if piece.phase == phase]
    given = [piece for piece in ops if piece.node.op == "placeholder"]
    given += dict.fromkeys(x for piece in ops for x in piece.inputs if x.phase != phase)
    items = [Item("input", piece.node, [], _extents(piece)) for piece in given]
    numbers, order = {piece: number for number, piece in enumerate(given)}, StartOrder[Piece]()
    for piece in [*(piece for piece in ops if piece not in numbers), output]:
        inputs = [numbers[x] for x in piece.inputs if x in numbers]
        if piece.role == "run":
            item = item_of(piece.node, inputs, _extents(piece), machine)
            if item.kind == "wait":  # for one of the model's own collectives, whose start got a wait below
                item.kind = "alias"
        else:
            item = Item("alias" if piece.role == "take" else "fusible", piece.node, inputs, _extents(piece))
        items.append(item)
        order.add(piece, piece.inputs, item.kind == "heavy" or piece.role in ("join", "add"))
        if item.kind == "start":
            order.add_start(piece, piece.part)
            items.append(Item("wait", piece.node, [len(items) - 1], item.results))
        numbers[piece] = len(items) - 1
    tasks = tasks_of(items, machine.device)
    starts = [numbers[piece] - 1 for piece in order.starts()]  # each stands just before its wait
    return arrange(tasks, starts, limits_of(tasks, max(piece.parts for piece in pieces)))[1]


def _extents(piece: Piece) -> list[Extent]:
    """The largest shards of its results, with every dynamic length at one fixed value."""
    node, extents = piece.node, []
    for number, result in ({0: node} if info(node).layout is not None else results_of(node)).items():
        if (layout := info(result).layout) and isinstance(value := value_of(result), torch.Tensor):
            shape = [*_largest_shard(layout)]
            if piece.part is not None and piece.chunks:
                shape[piece.chunks.place.dim] *= piece.chunks.fractions[piece.part]
            elif piece.region and (place := piece.region.ops[node].results[number]):
                shape[place.dim] /= piece.parts
            extents.append(Extent(tuple(shape), value.element_size()))
    return extents


@lru_cache(maxsize=8192)
def _largest_shard(layout: Layout) -> tuple[float, ...]:
    shape: list[float] = list(map(nominal, layout.shape))
    for split in layout.splits:
        shape[split.dim] *= split.largest_share
    return tuple(shape)
