"""The cost of each op of a graph: products by their FLOPs, and other ops by the memory that they touch."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from tpcompile.compat import aten, tree_leaves
from tpcompile.layout import Axis
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

from ..ir.node import info, move_of
from ..ir.ops import communicates, constrain, move
from ..ir.plan import COLLECTIVE_KINDS
from ..ir.program import is_wait, nodes_in, starts_collective, value_of
from ..ir.recorder import traced_size
from .machine import AxisLink, Device, Machine, buffer_share, loopback, nvswitch, op_seconds
from .products import flops_of, is_heavy_op

# Inductor fuses neighbouring `fusible` ops, so they touch memory only where they meet ops of other kinds.
# An `alias` touches none. A collective is a `start` and a `wait`.
Kind = Literal["input", "output", "alias", "fusible", "heavy", "start", "wait"]
_RELABELLING = {move, constrain, FROM_SHARDS, TO_SHARDS}  # at most a slice, unless a move communicates


class Extent(NamedTuple):
    """The size of a tensor on one rank."""

    shape: tuple[float, ...]
    itemsize: int

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * self.itemsize


@dataclass
class Item:
    """An op as one rank runs it. `inputs` are the numbers of earlier items."""

    kind: Kind
    node: fx.Node
    inputs: list[int]
    results: Sequence[Extent]
    # Of a `start`:
    collective: str = ""
    link: AxisLink | None = None
    axis: str = ""

    @property
    def bytes(self) -> float:
        return sum(result.bytes for result in self.results)

    def start(self, collective: str, axis: Axis, machine: Machine) -> None:
        self.kind, self.collective, self.axis, self.link = "start", collective, axis.name, machine.links[axis]


@dataclass
class Task:
    """What an item costs, in seconds and bytes, and which earlier tasks it `needs`."""

    needs: list[int]
    seconds: float = 0.0  # on the stream of compute
    allocates: float = 0.0
    reads: list[int] = field(default_factory=list)  # the tasks whose memory this one keeps alive
    is_urgent: bool = False  # it costs nothing, so it is never put off
    # Of a collective's start:
    link: Hashable = None
    link_seconds: float = 0.0
    buffer: float = 0.0  # in bytes
    # Of its wait:
    waits_for: int | None = None


@functools.lru_cache(maxsize=4096)
def is_alias(target: Any) -> bool:
    return (
        target is operator.getitem or getattr(target, "is_view", False) or target is aten._unsafe_view.default
    )


def extents_of(value: Any) -> list[Extent]:
    """Of the tensors in a node's value, at the sizes that it was traced with."""
    tensors = [value] if isinstance(value, torch.Tensor) else filter(torch.is_tensor, tree_leaves(value))
    return [Extent(tuple(map(traced_size, x.shape)), x.element_size()) for x in tensors]


def items_of(nodes: Sequence[fx.Node], machine: Machine) -> list[Item]:
    """For the nodes of a rank's own graph."""
    numbers, items = {node: number for number, node in enumerate(nodes)}, []
    for node in nodes:
        inputs = [numbers[x] for x in nodes_in(node.args, node.kwargs)]
        items.append(item_of(node, inputs, extents_of(value_of(node)), machine))
    return items


def item_of(node: fx.Node, inputs: list[int], results: Sequence[Extent], machine: Machine) -> Item:
    """For a node from before or after `localize`. `results` are the shards on one rank."""
    item = Item("fusible", node, inputs, results)
    if node.op != "call_function":
        item.kind = "output" if node.op == "output" else "input"
    elif communicates(node):
        item.start(move_of(node).step.kind, move_of(node).axis, machine)
    elif (is_start := starts_collective(node)) and (planned := info(node).collective):
        item.start(planned.kind, planned.axis, machine)
    elif is_start:  # one of the model's own, on a group of which nothing is known
        item.kind = "start"
        item.collective = next((x for x in COLLECTIVE_KINDS.values() if x in str(node.target)), "all_gather")
        is_cuda = any(getattr(x, "is_cuda", False) for x in tree_leaves(value_of(node)))
        item.link = nvswitch(8) if is_cuda else loopback(2)
    elif is_wait(node) and starts_collective(node.all_input_nodes[0]):
        item.kind = "wait"
    elif is_alias(node.target) or node.target in _RELABELLING:
        item.kind = "alias"
    elif is_heavy_op(node):
        item.kind = "heavy"
    return item


def tasks_of(items: Sequence[Item], device: Device) -> list[Task]:
    owners: list[int] = []  # for each item, the one that allocated its memory
    for number, item in enumerate(items):
        owners.append(owners[item.inputs[0]] if item.kind in ("alias", "wait") and item.inputs else number)
    sizes = [item.bytes for item in items]
    stored = {owners[i] for item in items if item.kind in ("heavy", "start", "output") for i in item.inputs}
    loaded: set[int] = set()
    tasks: list[Task] = []
    for number, item in enumerate(items):
        size = sizes[number] if owners[number] == number else 0.0
        task = Task(list(item.inputs), allocates=size, reads=[owners[i] for i in item.inputs])
        if item.kind == "heavy":
            task.seconds = _heavy_seconds(item, [x for i in item.inputs for x in items[i].results], device)
        elif item.kind == "fusible":
            # A fused kernel is charged to the ops that first read its inputs, and to the one that it stores.
            fresh = {i for i in item.inputs if items[owners[i]].kind != "fusible"} - loaded
            loaded |= fresh
            read = sum(min(sizes[i], sizes[owners[i]]) for i in sorted(fresh))
            task.seconds = op_seconds(device, read + size) if number in stored else read / device.bandwidth
        elif item.kind == "start":
            assert item.link is not None
            task.link, task.buffer = item.axis, _buffer_bytes(item, sum(sizes[i] for i in item.inputs))
            task.link_seconds, task.seconds = item.link.seconds(item.collective, task.buffer)
        elif item.kind == "wait":
            task.waits_for = item.inputs[0]
            task.reads += tasks[task.waits_for].reads
        task.is_urgent = item.kind == "input" or (item.kind != "output" and not item.results)
        tasks.append(task)
    return tasks


def _buffer_bytes(start: Item, input_bytes: float) -> float:
    if start.node.target is not move:
        return max(start.bytes, input_bytes)
    step = move_of(start.node).step
    return start.bytes / step.target.largest_share * buffer_share(step)


def _heavy_seconds(item: Item, operands: list[Extent], device: Device) -> float:
    flops = flops_of(item.node, [x.shape for x in operands], [x.shape for x in item.results])
    traffic = item.bytes + sum(operand.bytes for operand in operands)
    return op_seconds(device, traffic, flops, operands[0].itemsize if operands else 4)
