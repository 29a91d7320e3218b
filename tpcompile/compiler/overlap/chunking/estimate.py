"""Estimates the time of a list of pieces from what all ranks share: full shapes, layouts and the machine."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from tpcompile.api.report import Phase
from tpcompile.compiler.cost.machine import Machine
from tpcompile.compiler.cost.ops import Extent, Item, item_of, tasks_of
from tpcompile.compiler.ir.node import info
from tpcompile.compiler.ir.program import results_of, value_of
from tpcompile.compiler.overlap.order import StartOrder
from tpcompile.compiler.overlap.timeline import Forecast, arrange, limits_of
from tpcompile.layout import Layout
from tpcompile.layout.sizes import nominal

from .pieces import Piece


def estimate(pieces: Sequence[Piece], machine: Machine) -> Forecast:
    return _estimate_half(pieces, "forward", machine).then(_estimate_half(pieces, "backward", machine))


def _estimate_half(pieces: Sequence[Piece], phase: Phase, machine: Machine) -> Forecast:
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
