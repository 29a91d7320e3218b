"""Prices a graph's ops as tasks: products by their arithmetic, and the rest by the memory that they touch."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tpcompile.compat import ATTENTION_OPS, aten
from tpcompile.compiler.overlap.timeline import Limits, Task

from .machine import Device, Link

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_WINDOWED_ATTENTION = (aten._flash_attention_forward.default, aten._flash_attention_backward.default)
# A block keeps about this many tensors of the size of its largest collective.
BLOCK_TENSORS = 16

# `fusible` ops touch memory only where they meet ops of other kinds, and an `alias` touches none.
Kind = Literal["input", "output", "alias", "fusible", "heavy", "start", "wait"]


class Extent(NamedTuple):
    shape: tuple[float, ...]
    itemsize: int

    @property
    def elements(self) -> float:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.elements * self.itemsize


@dataclass
class Item:
    """An op as one rank runs it. `inputs` are the numbers of earlier items."""

    kind: Kind
    inputs: list[int]
    results: Sequence[Extent] = ()
    target: Any = None
    is_causal: bool = False
    collective: str = ""
    link: Link | None = None
    axis: str = ""


def is_heavy(target: Any) -> bool:
    attends = target in ATTENTION_OPS or target in (*ATTENTION_OPS.values(), *_WINDOWED_ATTENTION)
    is_kernel = getattr(target, "namespace", None) == "tpcompile_kernels"
    return attends or is_kernel or target in PRODUCTS or target in _CONVOLUTIONS


def kind_of(target: Any) -> Kind:
    if target is operator.getitem or getattr(target, "is_view", False) or target is aten._unsafe_view.default:
        return "alias"
    return "heavy" if is_heavy(target) else "fusible"


def tasks_of(items: Sequence[Item], device: Device) -> list[Task]:
    owners: list[int] = []
    for number, item in enumerate(items):
        owners.append(owners[item.inputs[0]] if item.kind in ("alias", "wait") and item.inputs else number)
    stored = {owners[i] for item in items if item.kind in ("heavy", "start", "output") for i in item.inputs}
    loaded: set[int] = set()
    tasks: list[Task] = []
    for number, item in enumerate(items):
        size = _bytes(item) if owners[number] == number else 0.0
        task = Task(list(item.inputs), allocates=size, reads=[owners[i] for i in item.inputs])
        if item.kind == "heavy":
            task.seconds = _heavy_seconds(item, [x for i in item.inputs for x in items[i].results], device)
        elif item.kind == "fusible":
            fresh = {i for i in item.inputs if items[owners[i]].kind != "fusible"} - loaded
            loaded |= fresh
            traffic = sum(min(_bytes(items[i]), _bytes(items[owners[i]])) for i in sorted(fresh))
            task.seconds = (traffic + size * (number in stored)) / device.bandwidth
            task.seconds += device.launch * (number in stored)
        elif item.kind == "start":
            assert item.link is not None
            task.link = item.axis
            task.link_seconds, task.seconds = item.link.seconds(item.collective, _sent(item, items))
        elif item.kind == "wait":
            task.waits_for = item.inputs[0]
            task.reads += tasks[task.waits_for].reads
        task.is_urgent = item.kind == "input" or (item.kind != "output" and not item.results)
        tasks.append(task)
    return tasks


def limits_of(items: Sequence[Item], parts: int) -> Limits:
    """Work is put off by a block at most, and holds no more than a block's tensors meanwhile."""
    largest = max((_sent(item, items) for item in items if item.kind == "start"), default=0.0)
    return Limits(delay=4 * parts, memory=BLOCK_TENSORS * parts * largest)


def _bytes(item: Item) -> float:
    return sum(result.bytes for result in item.results)


def _sent(start: Item, items: Sequence[Item]) -> float:
    return max(_bytes(start), sum(_bytes(items[i]) for i in start.inputs))


def _heavy_seconds(item: Item, operands: list[Extent], device: Device) -> float:
    rate = device.flops_16 if operands and operands[0].itemsize <= 2 else device.flops_32
    traffic = _bytes(item) + sum(operand.bytes for operand in operands)
    return _flops(item, operands) / rate + traffic / device.bandwidth + device.launch


def _flops(item: Item, operands: list[Extent]) -> float:
    name = str(item.target)
    matrices = [operand for operand in operands if len(operand.shape) > 1]
    if item.target in PRODUCTS:
        return 2 * item.results[0].elements * operands[-1].shape[-2]
    if len(matrices) < 2 or "norm" in name:
        return 0.0
    if "attention" in name:
        # Forward is two products and backward five. The keys are third or, in forward, as long as the third.
        products = 5 if "backward" in name else 2
        keys = matrices[min(2, len(matrices) - 1)].shape[-2]
        return 2 * products * matrices[0].elements * keys * (0.5 if item.is_causal else 1)
    # The sizes of a product's three matrices multiply to (m k n)^2. Kernels of several come near that.
    others, made = (sum(x.elements for x in xs) for xs in (matrices[1:], item.results))
    return 2 * math.sqrt(matrices[0].elements * others * made)
