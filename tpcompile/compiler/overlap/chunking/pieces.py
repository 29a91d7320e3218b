"""The graph with its regions run part by part, as a plain list that can be priced before it is built."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import fx

from tpcompile.api.report import Phase
from tpcompile.compiler.ir.node import info
from tpcompile.compiler.ir.ops import constrain
from tpcompile.compiler.ir.parts import TokenChunks, TokenIndex
from tpcompile.compiler.ir.program import arg, is_tensor, phase_of

from .regions import SUMS, Region


@dataclass(eq=False)
class Piece:
    """`run` is the node's op, on all tokens or on one part. The other roles rearrange the node's value."""

    role: Literal["run", "take", "join", "add"]
    node: fx.Node
    inputs: list["Piece"]
    phase: Phase
    cut: TokenChunks | None = None  # of the value
    part: int | None = None
    region: Region | None = None
    parts: int = 1


def pieces_of(graph: fx.Graph, regions: Sequence[Region], parts: int) -> list[Piece]:
    expansion = _Expansion(regions, parts)
    for node in graph.nodes:
        expansion.add(node)
    return expansion.pieces


def _arguments(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


class _Expansion:
    def __init__(self, regions: Sequence[Region], parts: int) -> None:
        self.regions = {op: region for region in regions for op in region.ops}
        self.counts = {region: min(parts, region.tokens.most_parts) for region in regions}
        self.cuts: dict[tuple[Region, TokenIndex], TokenChunks] = {}
        self.pieces: list[Piece] = []
        self.in_parts: dict[fx.Node, list[Piece]] = {}
        self.made: dict[tuple[fx.Node, TokenChunks | None, int | None], list[Piece]] = {}

    def add(self, node: fx.Node) -> None:
        phase = phase_of(node)
        if node.target is operator.getitem and arg(node, 0) in self.regions:
            parents = self.in_parts[arg(node, 0)]
            region = self.regions[arg(node, 0)]
            cut = self._cut(region, region.ops[arg(node, 0)].results[arg(node, 1)])
            self.in_parts[node] = [
                self._new(Piece("run", node, [parent], phase, cut, parent.part)) for parent in parents
            ]
        elif node in self.regions:
            self.in_parts[node] = self._run_parts(node, self.regions[node])
        else:
            is_output = node.op == "output"
            inputs = [self._whole(x, phase_of(x) if is_output else phase) for x in _arguments(node)]
            self.made[node, None, None] = [self._new(Piece("run", node, inputs, phase))]

    def _new(self, piece: Piece) -> Piece:
        self.pieces.append(piece)
        return piece

    def _cut(self, region: Region, place: TokenIndex | None) -> TokenChunks | None:
        if place and (region, place) not in self.cuts:
            self.cuts[region, place] = TokenChunks(place, region.tokens, self.counts[region])
        return self.cuts[region, place] if place else None

    def _run_parts(self, node: fx.Node, region: Region) -> list[Piece]:
        passage, phase = region.ops[node], phase_of(node)
        places = iter(passage.operands)
        cuts = [(x, self._cut(region, next(places)) if is_tensor(x) else None) for x in _arguments(node)]
        result, pieces = self._cut(region, passage.results[0]) if is_tensor(node) else None, []
        for part in range(count := self.counts[region]):
            inputs = [self._part(x, cut, part, phase) if cut else self._whole(x, phase) for x, cut in cuts]
            pieces.append(self._new(Piece("run", node, inputs, phase, result, part, region, count)))
        return pieces

    def _found(self, node: fx.Node, cut: TokenChunks | None, part: int | None, phase: Phase) -> Piece | None:
        """Backward can use what forward made, but not the other way round."""
        made = self.made.setdefault((node, cut, part), [])
        is_original = cut is None and node not in self.in_parts
        return next((piece for piece in made if is_original or piece.phase in (phase, "forward")), None)

    def _part(self, node: fx.Node, cut: TokenChunks, part: int, phase: Phase) -> Piece:
        if node in self.in_parts and self.in_parts[node][0].cut is cut:
            return self.in_parts[node][part]
        if (piece := self._found(node, cut, part, phase)) is None:
            piece = self._new(Piece("take", node, [self._whole(node, phase)], phase, cut, part))
            self.made[node, cut, part].append(piece)
        return piece

    def _whole(self, node: fx.Node, phase: Phase) -> Piece:
        if piece := self._found(node, None, None, phase):
            return piece
        parts, rule = self.in_parts[node], info(node).rule
        if node.target is constrain or (rule and is_tensor(node) and (rule.is_view or not rule.operands)):
            # Joined before the view, the parts are copied as they lie, and once for all of their views.
            piece = Piece("run", node, [self._whole(x, phase) for x in _arguments(node)], phase)
        elif parts[0].cut:
            piece = Piece("join", node, parts, phase, parts[0].cut)
        elif node.target in SUMS:
            piece = Piece("add", node, parts, phase)
        else:  # attention's lengths and unused seeds, which are the same for every part
            return parts[0]
        self.made[node, None, None].append(self._new(piece))
        return piece
