"""A rank's memory over one step, from when each tensor of the scheduled graphs is made and last read."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import fx, nn

from tpcompile.compat import aten, prims, tree_leaves
from tpcompile.compat.dtensors import shard_of
from tpcompile.compiler.cost.ops import kind_of
from tpcompile.compiler.ir.program import arg, is_tensor, is_wait, mutates, starts_collective, value_of
from tpcompile.compiler.ir.recorder import traced_size

from .transfers import ParameterInput

OPTIMIZER_STATES = 2  # AdamW's, in the parameter's dtype
_CAST = prims.convert_element_type.default


class Memory(NamedTuple):
    """In bytes. Gradients grow as activations are freed, so `peak` is not the sum of the others."""

    parameters: int  # with the buffers
    gradients: int
    optimizer: int
    activations: int  # saved for backward
    peak: int


class Use(NamedTuple):
    """What graphs allocate, beyond their inputs. Each figure grows evenly with the layers."""

    forward_peak: int = 0
    saved: int = 0
    early_peak: int = 0  # in the first half of backward, while most activations are there
    late_peak: int = 0  # in the second, when most gradients are
    gradients: int = 0  # of parameters


def estimate_memory(model: nn.Module, inputs: object, use: Use) -> Memory:
    """For a step that starts without gradients, as after `zero_grad()`."""
    held = _bytes_of([*model.parameters(), *model.buffers()])
    trained = _bytes_of(p for p in model.parameters() if p.requires_grad)
    gradients = min(trained, use.gradients)
    optimizer, peak = OPTIMIZER_STATES * gradients, max(use.forward_peak, use.early_peak, use.late_peak)
    return Memory(
        held, gradients, optimizer, use.saved, held + optimizer + _bytes_of(tree_leaves(inputs)) + peak
    )


def in_sequence(uses: Sequence[Use]) -> Use:
    """Each graph runs beside what earlier ones saved, and its backward beside later ones' gradients."""
    total = Use()
    for use in reversed(uses):
        total = Use(
            max(use.forward_peak, use.saved + total.forward_peak),
            use.saved + total.saved,
            max(use.early_peak + total.gradients, use.saved + total.early_peak),
            max(use.late_peak + total.gradients, use.saved + total.late_peak),
            use.gradients + total.gradients,
        )
    return total


def use_of(
    halves: Mapping[str, fx.Graph], parameters: Mapping[str, ParameterInput], fuses: bool, follows: bool
) -> Use:
    """With `fuses`, as under Inductor, values that only pass between element-wise ops take no memory.

    A graph that `follows` another keeps that one's results alive if it saves them.
    """
    if "forward" not in halves:
        return Use()
    life = _Lifetimes(fuses)
    life.follow(halves["forward"], {})
    cut = life.now
    if "backward" not in halves:
        return Use(max(life.totals()))
    life.follow(halves["backward"], {x.name: x for x in halves["forward"].output_node().all_input_nodes})
    totals = life.totals()
    middle = (cut + len(halves["backward"].find_nodes(op="placeholder")) + life.now) // 2
    saved = sum(size for buffer, size in life.sizes.items() if life.born[buffer] < cut < life.dies[buffer])
    inputs = halves["forward"].find_nodes(op="placeholder")
    gradients = _bytes_of(
        value_of(x) for x in inputs if x.name in parameters and parameters[x.name].is_trained
    )
    kept = {*map(_input_behind, halves["forward"].output_node().all_input_nodes)} if follows else ()
    held = _bytes_of(value_of(x) for x in kept if x and x.name not in parameters)
    peaks = max(totals[: cut + 1]), saved, max(totals[cut : middle + 1]), max(totals[middle:])
    return Use._make([*(figure + held for figure in peaks), gradients])


def _input_behind(node: fx.Node) -> fx.Node | None:
    while kind_of(node.target) == "alias":
        node = node.all_input_nodes[0]
    return node if node.op == "placeholder" else None


class _Lifetimes:
    """A buffer is named by the node that makes it."""

    def __init__(self, fuses: bool) -> None:
        self.fuses, self.now = fuses, 0
        self.sizes: dict[fx.Node, int] = {}
        self.born: dict[fx.Node, int] = {}
        self.dies: dict[fx.Node, int] = {}
        self.needs: dict[fx.Node, frozenset[fx.Node]] = {}  # the buffers that a reader of each node touches
        self.may_overwrite: dict[fx.Node, frozenset[fx.Node]] = {}

    def follow(self, half: fx.Graph, saved: Mapping[str, fx.Node]) -> None:
        stored, incoming = _stored(half) if self.fuses else None, []
        for node in half.nodes:
            self.now += 1
            read = frozenset().union(*(self.needs[x] for x in node.all_input_nodes))
            if node.op == "placeholder" and node.name in saved:
                self.needs[node] = self.needs[saved[node.name]]
            elif node.op == "placeholder" and node.name.startswith("tangents"):
                incoming.append(node)
                self._allocate(node, self.now)
            elif node.op != "call_function":
                self.needs[node] = frozenset()
                read |= {*incoming}  # autograd holds them until backward returns
            elif node.target is operator.getitem and (maker := arg(node, 0)) in self.born:
                self.sizes[maker] -= self._allocate(node, self.born[maker])
                continue
            elif _is_alias(node):
                self.needs[node] = self.needs[node.all_input_nodes[0]] if node.all_input_nodes else read
                if is_wait(node):  # a collective reads its input until then
                    read = read.union(*(self.needs[x] for x in arg(node, 0).all_input_nodes))
            elif stored is None or node in stored:
                self._allocate(node, self.now)
                if stored is not None and _works_in_place(node):
                    self.may_overwrite[node] = read
            else:
                self.needs[node] = read if is_tensor(node) else frozenset()
            self.dies.update(dict.fromkeys(read, self.now))

    def _allocate(self, node: fx.Node, when: int) -> int:
        self.sizes[node] = size = _bytes_of(tree_leaves(value_of(node)))
        self.born[node], self.dies[node], self.needs[node] = when, when, frozenset([node])
        return size

    def totals(self) -> list[int]:
        changes = [0] * (self.now + 2)
        for buffer, size in self.sizes.items():
            changes[self.born[buffer]] += size
            changes[self.dies[buffer] + 1] -= size
        for node, read in self.may_overwrite.items():
            if any(self.dies[x] == self.born[node] and self._are_alike(x, node) for x in read):
                changes[self.born[node]] -= self.sizes[node]
                changes[self.born[node] + 1] += self.sizes[node]
        return list(itertools.accumulate(changes))

    def _are_alike(self, a: fx.Node, b: fx.Node) -> bool:
        is_ours = a.op != "placeholder" and is_tensor(a)
        return is_ours and self.sizes[a] == self.sizes[b] and value_of(a).dtype == value_of(b).dtype


def _works_in_place(node: fx.Node) -> bool:
    """Inductor writes such a result over an operand that nothing else will read. A clone rearranges."""
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_elementwise and node.target is not aten.clone.default) or node.target is _CAST


def _is_alias(node: fx.Node) -> bool:
    return kind_of(node.target) == "alias" or is_wait(node) or mutates(node)


def _stored(half: fx.Graph) -> set[fx.Node]:
    """Inductor stores what it does not fuse, what such ops read, reductions, and long shared chains."""
    stored, wanted = set(), set()
    for node in reversed(half.nodes):
        is_opaque = kind_of(node.target) == "heavy" or starts_collective(node) or not is_tensor(node)
        if is_opaque or (_is_alias(node) and node in wanted):
            wanted.update(node.all_input_nodes)
        if is_opaque or node in wanted or _shrinks(node):
            stored.add(node)
    return stored


def _shrinks(node: fx.Node) -> bool:
    operands = [value_of(x) for x in node.all_input_nodes if is_tensor(x)]
    return any(_elements(x) > _elements(value_of(node)) for x in operands)


def _elements(x: torch.Tensor) -> int:
    return math.prod(map(traced_size, x.shape))


def _bytes_of(values: Iterable[object]) -> int:
    shards = (shard_of(x) for x in values if isinstance(x, torch.Tensor))
    return sum(_elements(x) * x.element_size() for x in shards)
