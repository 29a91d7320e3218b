"""The order in which every rank starts the collectives."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from torch import fx

from ..cost.products import is_heavy_op
from ..ir.node import info, set_info
from ..ir.ops import add_parts, communicates, join_parts
from ..ir.program import Program, is_foreign_collective, mutates, phase_of

Op = TypeVar("Op", bound=Hashable)


class StartOrder(Generic[Op]):
    """Keeps the graph's order, except that a part goes through a whole segment before the next part does.

    A segment is what lies between two products, such as a reduce-scatter, a norm and an all-gather. For two
    parts the graph has `scatter 1, scatter 2, gather 1, gather 2`, so the first part's next product would
    wait for the second scatter. The order becomes `scatter 1, gather 1, scatter 2, gather 2`.
    """

    def __init__(self) -> None:
        self._depths: dict[Op, int] = {}
        self._starts: list[tuple[Hashable, int, Op]] = []

    def add(self, op: Op, inputs: Iterable[Op], ends_segment: bool) -> None:
        """Heavy ops end a segment, and so do those that put parts together."""
        self._depths[op] = max((self._depths.get(x, 0) for x in inputs), default=0) + ends_segment

    def add_start(self, op: Op, part: int | None, section: Hashable = None) -> None:
        """After `add`, for a collective. It never changes places with one of another `section`."""
        self._starts.append(((section, self._depths[op], part is None), part or 0, op))

    def starts(self) -> list[Op]:
        segments = itertools.groupby(self._starts, lambda start: start[0])
        return [op for _, segment in segments for _, _, op in sorted(segment, key=lambda start: start[1])]


def order_collectives(program: Program) -> None:
    order, writes = StartOrder[fx.Node](), 0
    for node in program.graph.nodes:
        order.add(node, node.all_input_nodes, node.target in (join_parts, add_parts) or is_heavy_op(node))
        writes += mutates(node) or is_foreign_collective(node)
        if communicates(node):
            order.add_start(node, info(node).part, (phase_of(node), writes))
    for number, node in enumerate(order.starts()):
        set_info(node, order=number)
