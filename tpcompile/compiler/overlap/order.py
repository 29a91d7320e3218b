"""The order in which every rank starts the collectives."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tpcompile.compiler.cost.ops import is_heavy
from tpcompile.compiler.ir.node import info, set_info
from tpcompile.compiler.ir.ops import add_parts, communicates, join_parts
from tpcompile.compiler.ir.program import Program, is_foreign_collective, mutates, phase_of


class Slot(NamedTuple):
    """A collective. Those of one `stage` have only light work on a single part between them."""

    stage: Hashable
    part: int | None


def in_turn(slots: Sequence[Slot]) -> Iterable[int]:
    """A part goes through a whole stage, such as reduce-scatter, norm and all-gather, before the next does.

    Otherwise each part's second collective would queue behind the first ones of all later parts.
    """
    runs = itertools.groupby(range(len(slots)), lambda i: (slots[i].stage, slots[i].part is None))
    for _, run in runs:
        yield from sorted(run, key=lambda i: slots[i].part or 0)


def order_collectives(program: Program) -> None:
    depths: dict[Hashable, int] = {}
    moves, slots, writes = [], [], 0
    for node in program.graph.nodes:
        ends_stage = is_heavy(node.target) or node.target in (join_parts, add_parts)
        depths[node] = max((depths[x] for x in node.all_input_nodes), default=0) + ends_stage
        writes += mutates(node) or is_foreign_collective(node)
        if communicates(node):
            moves.append(node)
            slots.append(Slot((phase_of(node), writes, depths[node]), info(node).part))
    for turn, number in enumerate(in_turn(slots)):
        set_info(moves[number], order=turn)
