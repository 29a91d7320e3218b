"""Orders one half of the rank's graph: collectives as planned, each started early and waited for late."""

from collections.abc import Iterable

from torch import fx

from ..torch_internals import aten
from .program import is_wait, mutates, starts_collective

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution_backward.default)


def schedule(graph: fx.Graph, overlap: bool) -> None:
    """Between a start and its wait goes the work that is ready and that nothing has asked for yet.

    Work is put off by one collective at most, so the memory that it holds stays within a block's.
    """
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    starts = [node for node in nodes if starts_collective(node)]
    if not starts:
        return
    order = _Order(graph, nodes)
    planned = iter(sorted((n for n in starts if "collective" in n.meta), key=lambda n: n.meta["collective"]))
    horizons = [order.position[start] for start in starts[1:]] + [len(nodes)]
    waiting: list[fx.Node] = []
    reached = 0
    for slot, horizon in zip(starts, horizons, strict=True):
        start = next(planned) if "collective" in slot.meta else slot
        order.place([start] if overlap else [start, *start.users])
        waiting, reached = order.place_ready(waiting + nodes[reached:horizon]), horizon
    order.place(nodes)


def _is_heavy(node: fx.Node) -> bool:
    return node.target in _PRODUCTS or getattr(node.target, "namespace", None) == "tpcompile_kernels"


class _Order:
    def __init__(self, graph: fx.Graph, nodes: list[fx.Node]) -> None:
        self.output, self.position = graph.output_node(), {node: i for i, node in enumerate(nodes)}
        self.placed: set[fx.Node] = set(graph.find_nodes(op="placeholder"))
        self.needs = {node: list(node.all_input_nodes) for node in nodes}
        self.in_flight: list[fx.Node] = []
        # A write stays between the same nodes as before.
        barrier: list[fx.Node] = []
        since: list[fx.Node] = []
        for node in nodes:
            self.needs[node] += [] if is_wait(node) else barrier
            if mutates(node):
                self.needs[node] += since
                barrier, since = [node], []
            else:
                since.append(node)

    def place(self, goals: Iterable[fx.Node]) -> None:
        """Places `goals` and all that they need, in their old order."""
        found, stack = set(), list(goals)
        while stack:
            if (node := stack.pop()) not in self.placed and node not in found:
                found.add(node)
                stack += self.needs[node]
        for node in sorted(found, key=self.position.__getitem__):
            if node not in self.placed:
                self._append(node)

    def place_ready(self, candidates: list[fx.Node]) -> list[fx.Node]:
        """Places the work that waits for nothing, and returns the rest."""
        ready: dict[fx.Node, None] = {}
        for node in candidates:
            is_work = not is_wait(node) and not starts_collective(node)
            if is_work and all(need in self.placed or need in ready for need in self.needs[node]):
                ready[node] = None
        # Inductor may fuse light work with ops after the wait, and the wait then moves up to it.
        self.place(node for node in ready if _is_heavy(node))
        self.place(ready)
        return [node for node in candidates if node not in self.placed]

    def _append(self, node: fx.Node) -> None:
        if mutates(node):  # a collective in flight may be reading what this writes
            self.place([wait for start in self.in_flight for wait in start.users])
            self.in_flight.clear()
        elif starts_collective(node):
            self.in_flight.append(node)
        self.placed.add(node)
        self.output.prepend(node)
