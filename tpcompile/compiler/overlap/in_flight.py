"""Keeps the gathered weights and whole gradients that are in flight within a window of bytes."""

from torch import fx

from ..cost.ops import Task
from ..cost.products import is_heavy_op
from ..cost.weights import lookahead
from ..ir.node import info


def limit_weights_in_flight(nodes: list[fx.Node], tasks: list[Task], turns: list[int], window: int) -> None:
    """Adds to what the tasks need. `turns` are the numbers of those that start collectives, in order."""
    places = {number: place for place, number in enumerate(turns)}
    latest: list[int] = []  # for each task, the place of the last collective that it needs
    products: list[int | None] = []  # and the last product before it
    for number, (node, task) in enumerate(zip(nodes, tasks, strict=True)):
        # Only a write needs a later task, a wait. It needs that wait's start too, which is counted here.
        latest.append(max([places.get(number, -1), *(latest[need] for need in task.needs if need < number)]))
        products.append(number if is_heavy_op(node) else products[-1] if products else None)

    def pairs(kind: str) -> list[tuple[int, int]]:
        """Each such collective, with the one that lies a window before it."""
        planned = ((number, info(nodes[number]).collective) for number in turns)
        own = [number for number, each in planned if each and each.is_weight and each.kind == kind]
        earlier = lookahead([round(tasks[number].buffer) for number in own], window)
        return [(number, own[i]) for number, i in zip(own, earlier, strict=True)]

    # A gather needs nothing, so all would start at once. Only the first few may.
    for gather, earlier in (gathers := pairs("all_gather")):
        product = None if earlier == gathers[0][0] else products[earlier]
        if product is not None and latest[product] < places[gather]:
            tasks[gather].needs.append(product)
    # Only the wait frees a scatter's input. It comes before the next input is packed.
    waits = {task.waits_for: number for number, task in enumerate(tasks)}
    for scatter, earlier in pairs("reduce_scatter"):
        first = scatter
        while (packing := _only_for(first, nodes, tasks)) is not None:
            first = packing
        if earlier != scatter:
            tasks[first].needs.append(waits[earlier])


def _only_for(number: int, nodes: list[fx.Node], tasks: list[Task]) -> int | None:
    """The light task that makes this one's only operand, and is read by no other."""
    operands = nodes[number].all_input_nodes
    is_private = len(operands) == 1 and len(operands[0].users) == 1 and operands[0].op == "call_function"
    if not is_private or is_heavy_op(operands[0]) or tasks[tasks[number].needs[0]].waits_for is not None:
        return None
    return tasks[number].needs[0]
