"""Builds the graph of a list of pieces. Each part is a full tensor of its own, with a layout."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tpcompile.compat import on_fake_tensors
from tpcompile.compiler.ir.node import Move, info, layout_of, set_info, strategy_of
from tpcompile.compiler.ir.ops import add_parts, join_parts, move, take_part
from tpcompile.compiler.ir.parts import TokenChunks, TokenIndex
from tpcompile.compiler.ir.program import Program, phase_of, provenance, value_of
from tpcompile.compiler.ir.recorder import Sizes
from tpcompile.layout import Layout, Shape
from tpcompile.rules import Strategy

from .pieces import Piece


def rewrite(program: Program, pieces: Sequence[Piece]) -> None:
    builder = _Builder(program)
    for piece in pieces:
        builder.nodes[piece] = builder.build(piece)
    program.module.graph, program.is_chunked = builder.graph, True
    builder.graph.eliminate_dead_code()


class _Builder:
    def __init__(self, program: Program) -> None:
        self.graph, self.fake_mode, self.sizes = fx.Graph(), program.fake_mode, Sizes(program.graph)
        self.nodes: dict[Piece, fx.Node] = {}
        self.values: dict[tuple[Shape, torch.dtype, torch.device], torch.Tensor] = {}

    def build(self, piece: Piece) -> fx.Node:
        old, inputs = piece.node, [self.nodes[each] for each in piece.inputs]
        if piece.role == "run":
            queue = iter(inputs)
            new = self.graph.node_copy(old, lambda _: next(queue))
        else:
            target: Any = {"take": take_part, "join": join_parts, "add": add_parts}[piece.role]
            new = self.graph.call_function(target, (inputs[0] if piece.role == "take" else inputs,))
            new.meta.update(provenance(old), val=value_of(old))
            set_info(new, layout=layout_of(old), chunks=piece.chunks)
        if piece.phase != phase_of(old):
            new.meta["partitioner_tag"] = f"is_{piece.phase}"
            new.meta.pop("recompute", None)
        if piece.part is not None:
            layout = piece.chunks.layout(layout_of(old), piece.part) if piece.chunks else info(new).layout
            set_info(new, part=piece.part, chunks=piece.chunks, layout=layout)
            if piece.chunks:
                new.meta["val"] = self._value(value_of(old), layout_of(new).shape)
            if piece.region and old.target is not operator.getitem:
                self._narrow_op(new, piece)
        return new

    def _narrow_op(self, new: fx.Node, piece: Piece) -> None:
        assert piece.region is not None and piece.part is not None
        tokens, indices, part = piece.region.tokens, piece.region.ops[piece.node], piece.part

        def narrowed(layout: Layout, place: TokenIndex | None) -> Layout:
            return TokenChunks(place, tokens, piece.parts).layout(layout, part) if place else layout

        if new.target is move:
            ((step, cause, source),) = info(new).moves
            before, after = (narrowed(end, indices.operands[0]) for end in (step.source, step.target))
            cause = f"{cause}, part {part + 1} of {piece.parts}"
            set_info(
                new,
                moves=(Move(replace(step, source=before, target=after), cause, source),),
                parts=piece.parts,
            )
            new.meta["val"] = [self._value(value_of(new)[0], after.shape)]
        else:
            strategy = strategy_of(new)
            strategy = Strategy(
                tuple(map(narrowed, strategy.operands, indices.operands)),
                tuple(map(narrowed, strategy.results, indices.results)),
                narrowed(strategy.factors, indices.factor),
            )
            set_info(new, strategy=strategy)

    def _value(self, like: Any, shape: Shape) -> torch.Tensor:
        if (key := (shape, like.dtype, like.device)) not in self.values:
            with on_fake_tensors(self.fake_mode):
                self.values[key] = like.new_empty([self.sizes.value(size) for size in shape])
        return self.values[key]
