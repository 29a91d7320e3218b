"""The memory that a rank's graphs hold at each op, from when each buffer is made and last read."""

import itertools
import operator
from collections.abc import Mapping

import torch
from torch import fx

from tpcompile.compat import aten, prims

from ..ir.program import arg, is_tensor, is_wait, mutates, starts_collective, value_of
from .ops import extents_of, is_alias
from .products import is_heavy_op


def bytes_of(value: object) -> int:
    """Of all the tensors in `value`."""
    return round(sum(extent.bytes for extent in extents_of(value)))


class Lifetimes:
    """A buffer is named by the node that makes it, and time counts the nodes followed so far.

    With `fuses`, as under Inductor, values that only pass between element-wise ops take no memory.
    """

    def __init__(self, fuses: bool) -> None:
        self.fuses, self.now = fuses, 0
        self.sizes: dict[fx.Node, int] = {}
        self.born: dict[fx.Node, int] = {}
        self.dies: dict[fx.Node, int] = {}
        self._needs: dict[fx.Node, frozenset[fx.Node]] = {}  # the buffers that a reader of each node touches
        self._may_overwrite: dict[fx.Node, frozenset[fx.Node]] = {}

    def follow(self, half: fx.Graph, saved: Mapping[str, fx.Node]) -> None:
        """Forward, or then backward with the nodes that forward has `saved`, by name."""
        stored, incoming = _stored(half) if self.fuses else None, []
        for node in half.nodes:
            self.now += 1
            read = frozenset().union(*(self._needs[x] for x in node.all_input_nodes))
            if node.op == "placeholder" and node.name in saved:
                self._needs[node] = self._needs[saved[node.name]]
            elif node.op == "placeholder" and node.name.startswith("tangents"):
                incoming.append(node)
                self._allocate(node, self.now)
            elif node.op != "call_function":
                self._needs[node] = frozenset()
                read |= {*incoming}  # autograd holds them until backward returns
            elif node.target is operator.getitem and (maker := arg(node, 0)) in self.born:
                self.sizes[maker] -= self._allocate(node, self.born[maker])  # each result is freed by itself
                continue
            elif _shares_a_buffer(node):
                self._needs[node] = self._needs[node.all_input_nodes[0]] if node.all_input_nodes else read
                if is_wait(node):  # a collective reads its input until then
                    read = read.union(*(self._needs[x] for x in arg(node, 0).all_input_nodes))
            elif stored is None or node in stored:
                self._allocate(node, self.now)
                if stored is not None and _works_in_place(node):
                    self._may_overwrite[node] = read
            else:
                self._needs[node] = read if is_tensor(node) else frozenset()
            self.dies.update(dict.fromkeys(read, self.now))

    def totals(self) -> list[int]:
        """The bytes in use at each time."""
        changes = [0] * (self.now + 2)
        for buffer, size in self.sizes.items():
            changes[self.born[buffer]] += size
            changes[self.dies[buffer] + 1] -= size
        for node, read in self._may_overwrite.items():
            if any(self.dies[x] == self.born[node] and self._can_hold(x, node) for x in read):
                changes[self.born[node]] -= self.sizes[node]
                changes[self.born[node] + 1] += self.sizes[node]
        return list(itertools.accumulate(changes))

    def _allocate(self, node: fx.Node, when: int) -> int:
        self.sizes[node] = size = bytes_of(value_of(node))
        self.born[node], self.dies[node], self._needs[node] = when, when, frozenset([node])
        return size

    def _can_hold(self, old: fx.Node, new: fx.Node) -> bool:
        is_ours = old.op != "placeholder" and is_tensor(old)
        return is_ours and self.sizes[old] == self.sizes[new] and value_of(old).dtype == value_of(new).dtype


def _works_in_place(node: fx.Node) -> bool:
    """Inductor writes such a result over an operand that nothing else will read. A clone may transpose."""
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target is not aten.clone.default:
        return True
    return node.target is prims.convert_element_type.default


def _shares_a_buffer(node: fx.Node) -> bool:
    return is_alias(node.target) or is_wait(node) or mutates(node)


def _stored(half: fx.Graph) -> set[fx.Node]:
    """Inductor stores the results of reductions, and the operands and results of ops that it cannot fuse."""
    stored, wanted = set(), set()
    for node in reversed(half.nodes):
        is_opaque = not is_tensor(node) or starts_collective(node) or is_heavy_op(node)
        if is_opaque or (_shares_a_buffer(node) and node in wanted):
            wanted.update(node.all_input_nodes)
        if is_opaque or node in wanted or any(_elements(x) > _elements(node) for x in node.all_input_nodes):
            stored.add(node)
    return stored


def _elements(node: fx.Node) -> int:
    return bytes_of(value_of(node)) // value_of(node).element_size() if is_tensor(node) else 0
