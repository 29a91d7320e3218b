"""Moves each gather of weights about a layer forward in the order of the collectives.

In backward it then starts before the gradients of the layer above are summed, and compute need not wait.
`overlap/in_flight.py` keeps it from starting sooner than that.
"""

from typing import get_args

from torch import fx

from tpcompile.api.report import Phase

from ..cost.weights import lookahead, moved_bytes, weight_gathers, window_bytes
from ..ir.ops import communicates
from ..ir.program import Program, is_foreign_collective, mutates, phase_of
from ..ir.turns import Turn, set_order, turns_of


def prefetch(program: Program) -> None:
    if not program.options.overlap or _has_barriers(program.graph):
        return
    turns, gathers = turns_of(program.graph), weight_gathers(program.graph)
    places: dict[Turn, int] = {turn: place for place, turn in enumerate(turns)}
    earlier = dict(places)
    for phase in get_args(Phase):
        own = [turn for turn in turns if turn.node in gathers and turn.phase == phase]
        ahead = lookahead([moved_bytes(turn.node) for turn in own], window_bytes(program.bucket_bytes, phase))
        start = next((place - 1 for turn, place in places.items() if turn.phase == phase), 0)
        earlier |= {turn: places[own[i]] if i else start for turn, i in zip(own, ahead, strict=True)}
    set_order(sorted(turns, key=earlier.__getitem__))  # stable, so each follows the one whose place it takes


def _has_barriers(graph: fx.Graph) -> bool:
    """No collective may pass a write, or one of the model's own."""
    closed = set()
    for node in graph.nodes:
        if is_foreign_collective(node) or (communicates(node) and phase_of(node) in closed):
            return True
        if mutates(node):
            closed.add(phase_of(node))
    return False
