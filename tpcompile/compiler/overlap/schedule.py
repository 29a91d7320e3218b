"""Orders one half of the rank's graph: collectives as planned, and other work inside their waits.

Ranks may order their other work differently, so this may go by local sizes.
"""

import torch
from torch import fx

from tpcompile.compat import OpOverload, tree_leaves
from tpcompile.compiler.cost.machine import LOOPBACK, Machine, nvswitch
from tpcompile.compiler.cost.ops import Extent, Item, kind_of, limits_of, tasks_of
from tpcompile.compiler.ir.node import collective_of, info
from tpcompile.compiler.ir.program import (
    is_foreign_collective,
    is_wait,
    mutates,
    named_arguments,
    nodes_inside,
    starts_collective,
    value_of,
)
from tpcompile.compiler.ir.recorder import traced_size

from .timeline import Forecast, Task, arrange


def schedule(graph: fx.Graph, machine: Machine, overlap: bool) -> Forecast:
    nodes = list(graph.nodes)
    starts = [node for node in nodes if starts_collective(node)]
    if not starts:
        return Forecast()
    numbers = {node: number for number, node in enumerate(nodes)}
    items = items_of(nodes, machine)
    tasks = tasks_of(items, machine.device)
    _keep_effects_in_order(nodes, numbers, tasks)
    # Collectives that the model brought with it keep their places among ours.
    ours = [start for start in starts if info(start).collective]
    planned = iter(sorted(ours, key=lambda start: collective_of(start).number))
    turns = [numbers[next(planned) if info(start).collective else start] for start in starts]
    parts = max((collective_of(start).parts for start in ours), default=1)
    order, forecast = arrange(tasks, turns, limits_of(items, parts) if overlap else None)
    for node in map(nodes.__getitem__, order):
        if node.op not in ("placeholder", "output"):
            nodes[-1].prepend(node)
    return forecast


def items_of(nodes: list[fx.Node], machine: Machine) -> list[Item]:
    numbers = {node: number for number, node in enumerate(nodes)}
    return [_item(node, numbers, machine) for node in nodes]


def _item(node: fx.Node, numbers: dict[fx.Node, int], machine: Machine) -> Item:
    tensors = [x for x in tree_leaves(value_of(node)) if isinstance(x, torch.Tensor)]
    results = [Extent(tuple(map(traced_size, x.shape)), x.element_size()) for x in tensors]
    inputs: list[int] = []
    fx.map_arg((node.args, node.kwargs), lambda operand: inputs.append(numbers[operand]))
    item = Item(kind_of(node.target), inputs, results, node.target)
    if node.op != "call_function":
        item.kind = "output" if node.op == "output" else "input"
    elif is_wait(node) and starts_collective(node.all_input_nodes[0]):
        item.kind = "wait"
    elif starts_collective(node):
        kinds = ("all_reduce", "reduce_scatter")
        item.kind, item.collective = "start", next((k for k in kinds if k in str(node.target)), "all_gather")
        if planned := info(node).collective:
            item.axis, item.link = planned.axis.name, machine.links[planned.axis]
        else:
            item.link = nvswitch(8) if any(x.is_cuda for x in tensors) else LOOPBACK
    elif item.kind == "heavy":
        arguments = named_arguments(node)
        item.is_causal = bool(arguments.get("is_causal")) or arguments.get("highest") is not None
    return item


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
        if _draws(node) or any(map(_draws, nodes_inside(node))):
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


def _draws(node: fx.Node) -> bool:
    seeded = isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags
    return seeded and bool(named_arguments(node).get("dropout_p", True))
