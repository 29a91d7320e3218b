"""Builds the graph of a list of pieces. It still has whole shapes and layouts, those of the parts."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from tpcompile.compat import on_fake_tensors
from tpcompile.compiler.ir.parts import TokenChunks, TokenIndex
from tpcompile.compiler.ir.program import Program, phase_of, provenance, value_of
from tpcompile.compiler.ir.recorder import Sizes
from tpcompile.compiler.lowering.reshard import move
from tpcompile.errors import CompilerError
from tpcompile.layout import Layout, Shape
from tpcompile.rules import Strategy

from .pieces import Piece

_UNLOWERED = "A graph in parts runs only after `localize`."


def take_part(x: torch.Tensor) -> torch.Tensor:
    """The node for part `meta["part"]` of `x`, by `meta["cut"]`. Like the next two, it is only a name."""
    raise CompilerError(_UNLOWERED)


def join_parts(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The node that undoes `meta["cut"]`."""
    raise CompilerError(_UNLOWERED)


def add_parts(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """The node that adds up the parts' sums."""
    raise CompilerError(_UNLOWERED)


def rewrite(program: Program, pieces: Sequence[Piece]) -> None:
    builder = _Builder(program)
    for piece in pieces:
        builder.nodes[piece] = builder.build(piece)
    program.module.graph = builder.graph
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
            new.meta.update(provenance(old), val=value_of(old), layout=old.meta["layout"], cut=piece.cut)
        if piece.phase != phase_of(old):
            new.meta["partitioner_tag"] = f"is_{piece.phase}"
            new.meta.pop("recompute", None)
        if piece.part is not None:
            new.meta["part"] = piece.part
            if piece.cut:
                new.meta["cut"] = piece.cut
                new.meta["layout"] = piece.cut.layout(old.meta["layout"], piece.part)
                new.meta["val"] = self._value(value_of(old), new.meta["layout"].shape)
            if piece.region and old.target is not operator.getitem:
                self._narrow_op(new, piece)
        return new

    def _narrow_op(self, new: fx.Node, piece: Piece) -> None:
        assert piece.region is not None
        tokens, passage, part = piece.region.tokens, piece.region.ops[piece.node], new.meta["part"]

        def narrowed(layout: Layout, place: TokenIndex | None) -> Layout:
            return TokenChunks(place, tokens, piece.parts).layout(layout, part) if place else layout

        if new.target is move:
            ((step, cause, source),) = (moves := new.meta["moves"])
            ends = {end: narrowed(getattr(step, end), passage.operands[0]) for end in ("source", "target")}
            cause = f"{cause}, part {part + 1} of {piece.parts}"
            new.meta.update(
                moves=[moves[0]._make((replace(step, **ends), cause, source))],
                val=[self._value(value_of(new)[0], ends["target"].shape)],
                parts=piece.parts,
            )
        else:
            strategy = new.meta["strategy"]
            new.meta["strategy"] = Strategy(
                tuple(map(narrowed, strategy.operands, passage.operands)),
                tuple(map(narrowed, strategy.results, passage.results)),
                narrowed(strategy.factors, passage.factor),
            )

    def _value(self, like: Any, shape: Shape) -> torch.Tensor:
        if (key := (shape, like.dtype, like.device)) not in self.values:
            with on_fake_tensors(self.fake_mode):
                self.values[key] = like.new_empty([self.sizes.value(size) for size in shape])
        return self.values[key]
