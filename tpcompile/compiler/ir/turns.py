"""The order of the collectives in the graph of full tensors, where backward may run a forward one again."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import fx

from tpcompile.api.report import Phase

from .node import info, set_info
from .ops import communicates
from .program import phase_of


class Turn(NamedTuple):
    """One run of a `move` that communicates."""

    node: fx.Node
    is_repeat: bool = False

    @property
    def phase(self) -> Phase:
        return "backward" if self.is_repeat else phase_of(self.node)


def turns_of(graph: fx.Graph) -> list[Turn]:
    """In the order in which all ranks start them."""
    orders = {}
    for node in filter(communicates, graph.nodes):
        orders[Turn(node)] = info(node).order
        if (order := info(node).repeat_order) is not None:
            orders[Turn(node, is_repeat=True)] = order
    return sorted(orders, key=orders.__getitem__)


def set_order(turns: Iterable[Turn]) -> None:
    for order, (node, is_repeat) in enumerate(turns):
        if is_repeat:
            set_info(node, repeat_order=order)
        else:
            set_info(node, order=order)
