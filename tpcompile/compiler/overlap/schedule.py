"""Orders a rank's forward or backward graph: collectives as planned, and other work while they are in flight.

Only the order of the collectives must be the same on all ranks, so this may go by the rank's own sizes.
"""

from torch import fx

from ..cost.machine import Machine
from ..cost.ops import Task, items_of, tasks_of
from ..ir.node import collective_of, info
from ..ir.program import (
    draws_randomly,
    is_foreign_collective,
    is_wait,
    mutates,
    nodes_inside,
    starts_collective,
)
from .in_flight import limit_weights_in_flight
from .timeline import arrange, limits_of


def schedule(graph: fx.Graph, machine: Machine, overlap: bool, weights_in_flight: int = 0) -> None:
    nodes = list(graph.nodes)
    starts = [node for node in nodes if starts_collective(node)]
    if not starts:
        return
    numbers = {node: number for number, node in enumerate(nodes)}
    tasks = tasks_of(items_of(nodes, machine), machine.device)
    _keep_effects_in_order(nodes, numbers, tasks)
    # Collectives that the model brought with it keep their places among ours.
    ours = [start for start in starts if info(start).collective]
    planned = iter(sorted(ours, key=lambda start: collective_of(start).number))
    turns = [numbers[next(planned) if info(start).collective else start] for start in starts]
    parts = max((collective_of(start).parts for start in ours), default=1)
    if overlap:
        limit_weights_in_flight(nodes, tasks, turns, weights_in_flight)
    order, _ = arrange(tasks, turns, limits_of(tasks, parts) if overlap else None)
    for node in map(nodes.__getitem__, order):
        if node.op not in ("placeholder", "output"):
            nodes[-1].prepend(node)


def _keep_effects_in_order(nodes: list[fx.Node], numbers: dict[fx.Node, int], tasks: list[Task]) -> None:
    """A write stays between the same nodes, with no collective in flight. Random draws keep their order.

    A collective of the model's that is not just a start and a wait counts as a write.
    """
    barrier: list[int] = []
    since: list[int] = []
    drawn: list[int] = []
    for number, (node, task) in enumerate(zip(nodes, tasks, strict=True)):
        if task.waits_for is None:
            task.needs += barrier
        if draws_randomly(node) or any(map(draws_randomly, nodes_inside(node))):
            task.needs += drawn
            drawn = [number]
        is_unscheduled = is_foreign_collective(node) and not starts_collective(node)
        if mutates(node) or is_unscheduled or node.op == "output":
            task.needs += since
            barrier, since = [number], []
        else:
            since.append(number)
        if task.link is not None:
            since += [numbers[user] for user in node.users if is_wait(user)]
