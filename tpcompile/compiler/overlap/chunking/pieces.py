"""The graph with its regions run part by part: first as a list that can be costed, and then as nodes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx

from tpcompile.api.report import Phase
from tpcompile.compat import on_fake_tensors
from tpcompile.layout import Layout, Shape
from tpcompile.rules import Strategy

from ...ir.node import info, layout_of, set_info, strategy_of
from ...ir.ops import add_parts, constrain, join_parts, move, take_part
from ...ir.parts import TokenChunks, TokenIndex
from ...ir.program import Program, arg, is_tensor, nodes_in, phase_of, provenance, value_of
from ...ir.recorder import Sizes
from .regions import SUMS, Region


@dataclass(eq=False)
class Piece:
    """A node of the graph to be built.

    `run` is the op of `node`, on all tokens or on one part. The other roles `take` a part of its result,
    `join` the parts, or `add` them up.
    """

    role: Literal["run", "take", "join", "add"]
    node: fx.Node
    inputs: list["Piece"]
    phase: Phase
    chunks: TokenChunks | None = None  # how the result is cut into parts
    part: int | None = None
    region: Region | None = None
    parts: int = 1


def pieces_of(graph: fx.Graph, regions: Sequence[Region], parts: int) -> list[Piece]:
    expansion = _Expansion(regions, parts)
    for node in graph.nodes:
        expansion.add(node)
    return expansion.pieces


class _Expansion:
    def __init__(self, regions: Sequence[Region], parts: int) -> None:
        self.regions = {op: region for region in regions for op in region.ops}
        self.counts = {region: min(parts, region.tokens.most_parts) for region in regions}
        self.known_chunks: dict[tuple[Region, TokenIndex], TokenChunks] = {}
        self.pieces: list[Piece] = []
        self.in_parts: dict[fx.Node, list[Piece]] = {}  # of the nodes that run part by part
        # All tokens of a node, or a part taken from them. Forward and backward may each have a copy.
        self.made: dict[tuple[fx.Node, TokenChunks | None, int | None], list[Piece]] = {}

    def add(self, node: fx.Node) -> None:
        phase = phase_of(node)
        if node.target is operator.getitem and (op := arg(node, 0)) in self.regions:
            parents, region = self.in_parts[op], self.regions[op]
            chunks = self._chunks(region, region.ops[op].results[arg(node, 1)])
            self.in_parts[node] = [
                self._new(Piece("run", node, [parent], phase, chunks, parent.part)) for parent in parents
            ]
        elif node in self.regions:
            self.in_parts[node] = self._run_parts(node, self.regions[node])
        else:
            is_output = node.op == "output"
            inputs = [
                self._joined(x, phase_of(x) if is_output else phase) for x in nodes_in(node.args, node.kwargs)
            ]
            self.made[node, None, None] = [self._new(Piece("run", node, inputs, phase))]

    def _new(self, piece: Piece) -> Piece:
        self.pieces.append(piece)
        return piece

    def _chunks(self, region: Region, place: TokenIndex | None) -> TokenChunks | None:
        if place and (region, place) not in self.known_chunks:
            self.known_chunks[region, place] = TokenChunks(place, region.tokens, self.counts[region])
        return self.known_chunks[region, place] if place else None

    def _run_parts(self, node: fx.Node, region: Region) -> list[Piece]:
        where, phase, pieces = region.ops[node], phase_of(node), []
        places = iter(where.operands)
        args = [
            (x, self._chunks(region, next(places)) if is_tensor(x) else None)
            for x in nodes_in(node.args, node.kwargs)
        ]
        result = self._chunks(region, where.results[0]) if is_tensor(node) else None
        for part in range(count := self.counts[region]):
            inputs = [self._part(x, how, part, phase) if how else self._joined(x, phase) for x, how in args]
            pieces.append(self._new(Piece("run", node, inputs, phase, result, part, region, count)))
        return pieces

    def _found(
        self, node: fx.Node, chunks: TokenChunks | None, part: int | None, phase: Phase
    ) -> Piece | None:
        """Backward can use what forward made, but not the other way round."""
        made = self.made.setdefault((node, chunks, part), [])
        is_original = chunks is None and node not in self.in_parts
        return next((piece for piece in made if is_original or piece.phase in (phase, "forward")), None)

    def _part(self, node: fx.Node, chunks: TokenChunks, part: int, phase: Phase) -> Piece:
        if node in self.in_parts and self.in_parts[node][0].chunks is chunks:
            return self.in_parts[node][part]
        if (piece := self._found(node, chunks, part, phase)) is None:
            piece = self._new(Piece("take", node, [self._joined(node, phase)], phase, chunks, part))
            self.made[node, chunks, part].append(piece)
        return piece

    def _joined(self, node: fx.Node, phase: Phase) -> Piece:
        if piece := self._found(node, None, None, phase):
            return piece
        parts, rule = self.in_parts[node], info(node).rule
        if node.target is constrain or (rule and is_tensor(node) and (rule.is_view or not rule.operands)):
            # Join before the view. The copy then needs no transposing, and serves all views of the tensor.
            piece = Piece(
                "run", node, [self._joined(x, phase) for x in nodes_in(node.args, node.kwargs)], phase
            )
        elif parts[0].chunks:
            piece = Piece("join", node, parts, phase, parts[0].chunks)
        elif node.target in SUMS:
            piece = Piece("add", node, parts, phase)
        else:  # attention's lengths and unused seeds, which are the same for every part
            return parts[0]
        self.made[node, None, None].append(self._new(piece))
        return piece


def rewrite(program: Program, pieces: Sequence[Piece]) -> None:
    """Builds the graph of `pieces`. Each part is a full tensor of its own, with a layout."""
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
            if piece.region:
                self._narrow_op(new, piece)
        return new

    def _narrow_op(self, new: fx.Node, piece: Piece) -> None:
        assert piece.region is not None and piece.part is not None
        tokens, indices, part = piece.region.tokens, piece.region.ops[piece.node], piece.part

        def narrowed(layout: Layout, place: TokenIndex | None) -> Layout:
            return TokenChunks(place, tokens, piece.parts).layout(layout, part) if place else layout

        if new.target is move:
            (each,) = info(new).moves
            step = each.step
            before, after = (narrowed(end, indices.operands[0]) for end in (step.source, step.target))
            step = replace(step, source=before, target=after)
            cause = f"{each.cause}, part {part + 1} of {piece.parts}"
            set_info(new, moves=(each._replace(step=step, cause=cause),), parts=piece.parts)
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
