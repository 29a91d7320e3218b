"""Forecasts a list of pieces from what all ranks share: whole shapes, layouts and the machine."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from tpcompile.api.report import Phase
from tpcompile.compiler.cost.machine import Machine
from tpcompile.compiler.cost.ops import Extent, Item, kind_of, limits_of, tasks_of
from tpcompile.compiler.ir.node import info, layout_of, move_of
from tpcompile.compiler.ir.ops import communicates, constrain, move
from tpcompile.compiler.ir.program import named_arguments, results_of, value_of
from tpcompile.compiler.overlap.order import Slot, in_turn
from tpcompile.compiler.overlap.timeline import Forecast, arrange
from tpcompile.layout import Layout
from tpcompile.layout.sizes import nominal
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

from .pieces import Piece


def estimate(pieces: Sequence[Piece], machine: Machine) -> Forecast:
    return _estimate_half(pieces, "forward", machine).then(_estimate_half(pieces, "backward", machine))


def _estimate_half(pieces: Sequence[Piece], phase: Phase, machine: Machine) -> Forecast:
    *ops, output = pieces
    ops = [piece for piece in ops if piece.phase == phase]
    given = [piece for piece in ops if piece.node.op == "placeholder"]
    given += dict.fromkeys(x for piece in ops for x in piece.inputs if x.phase != phase)
    items = [Item("input", [], _extents(piece)) for piece in given]
    numbers = {piece: number for number, piece in enumerate(given)}
    depths: dict[Piece, int] = {}
    starts, slots = [], []
    for piece in [*(piece for piece in ops if piece not in numbers), output]:
        inputs = [x for x in piece.inputs if x in numbers]
        items.append(item := _item(piece, [numbers[x] for x in inputs], machine))
        ends_stage = item.kind == "heavy" or piece.role in ("join", "add")
        depths[piece] = max((depths.get(x, 0) for x in inputs), default=0) + ends_stage
        if item.kind == "start":
            starts.append(len(items) - 1)
            slots.append(Slot(depths[piece], piece.part))
            items.append(Item("wait", [len(items) - 1], item.results))
        numbers[piece] = len(items) - 1
    limits = limits_of(items, max(piece.parts for piece in pieces))
    return arrange(tasks_of(items, machine.device), [starts[i] for i in in_turn(slots)], limits)[1]


def _item(piece: Piece, inputs: list[int], machine: Machine) -> Item:
    node = piece.node
    item = Item(kind_of(node.target), inputs, _extents(piece), node.target)
    if piece.role != "run":
        item.kind = "alias" if piece.role == "take" else "fusible"
    elif node.op != "call_function":
        item.kind = "output" if node.op == "output" else "input"
    elif communicates(node):
        step = move_of(node).step
        item.kind, item.collective = "start", step.kind
        item.axis, item.link = move_of(node).axis.name, machine.links[move_of(node).axis]
    elif node.target in (move, constrain, FROM_SHARDS, TO_SHARDS):
        item.kind = "alias"
    elif item.kind == "heavy":
        item.is_causal = bool(named_arguments(node).get("is_causal"))
    return item


def _extents(piece: Piece) -> list[Extent]:
    """The fullest rank's results, with every dynamic length at one fixed value."""
    node, extents = piece.node, []
    for number, result in ({0: node} if info(node).layout is not None else results_of(node)).items():
        if info(result).layout is not None and isinstance(value := value_of(result), torch.Tensor):
            shape = [*_fullest_shape(layout_of(result))]
            if piece.part is not None and piece.cut:
                shape[piece.cut.place.dim] *= piece.cut.fractions[piece.part]
            elif piece.region and (place := piece.region.ops[node].results[number]):
                shape[place.dim] /= piece.parts
            extents.append(Extent(tuple(shape), value.element_size()))
    return extents


@lru_cache(maxsize=8192)
def _fullest_shape(layout: Layout) -> tuple[float, ...]:
    shape: list[float] = list(map(nominal, layout.shape))
    for split in layout.splits:
        shape[split.dim] *= split.largest_share
    return tuple(shape)
