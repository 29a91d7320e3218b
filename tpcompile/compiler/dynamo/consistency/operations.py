"""Describes the ops of Dynamo's graph in words that depend neither on the rank nor on what is dynamic."""

import operator
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from tpcompile.layout import Size
from tpcompile.rules.call import size_of
from tpcompile.runtime.annotation import annotation_of, shards_text
from tpcompile.runtime.boundary import FROM_SHARDS, MARK, TO_SHARDS
from tpcompile.runtime.consistency.facts import HOLE, Fact

from ...ir.dynamo_graph import example_of
from ...ir.source import source_line

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_LITERALS = (bool, complex, str, type(None), type(...), torch.dtype, torch.memory_format, torch.layout)


def float_code(x: float) -> int:
    """A checksum of the first 12 digits, since a dynamic graph may round differently from Python."""
    return zlib.crc32(f"{x + 0.0:.11e}".encode())


class FloatCode(sympy.Function):
    """`float_code`, which lets a float count among the sizes of a fact whether it is dynamic or not."""


def is_number(node: fx.Node) -> bool:
    """Whether `node` is a number or a shape. A static graph has no such node, so the facts leave it out."""
    value = example_of(node)
    return all(isinstance(x, _NUMBERS) for x in (value if type(value) is tuple else [value]))


def upstream(
    graph: fx.Graph, is_seed: Callable[[fx.Node], bool], passes: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    """The seeds, and the operands of each node found that `passes`."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if not is_number(node) and (is_seed(node) or any(x in found and passes(x) for x in node.users)):
            found.add(node)
    return found


def behind(module: fx.GraphModule, names: Collection[str]) -> set[fx.Node]:
    """The nodes of these names and all that they are computed from, apart from a rank's own shards."""

    def is_seed(node: fx.Node) -> bool:
        return node.name in names or any(behind(body, names) for body in _bodies(module, node))

    return upstream(module.graph, is_seed, lambda node: node.target is not FROM_SHARDS)


def _bodies(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs of a higher-order op, such as a checkpoint."""
    found = (operator.attrgetter(str(x.target))(module) for x in node.all_input_nodes if x.op == "get_attr")
    return [body for body in found if isinstance(body, fx.GraphModule)]


def operation_facts(
    module: fx.GraphModule, names: Collection[str], inputs: Mapping[fx.Node, str]
) -> list[Fact]:
    """One fact for each op `behind` these names. `inputs` says what to call the placeholders."""
    writer = _Writer(names, dict(inputs))
    writer.add(module)
    return writer.facts


class _Writer:
    def __init__(self, names: Collection[str], labels: dict[fx.Node, str]) -> None:
        self.facts: list[Fact] = []
        self._names, self._labels = names, labels
        self._sizes: list[Size] = []
        self._floats: list[Any] = []

    def add(self, module: fx.GraphModule) -> None:
        wanted = behind(module, self._names)
        for node in module.graph.nodes:
            if node in wanted and node.op.startswith("call"):
                for body in (bodies := _bodies(module, node)):
                    self.add(body)
                self._sizes, self._floats = [], []
                name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "op")
                text = f"{name.removesuffix('.default')}({', '.join(self._arguments(node, bool(bodies)))})"
                self._labels[node] = f"%{len(self.facts) + 1}"
                codes = [float_code(x) if isinstance(x, float) else FloatCode(x) for x in self._floats]
                subject, sizes = f"operation {self._labels[node]}", (*self._sizes, *codes)
                note = ", ".join([source_line(node), *(f"with {x}" for x in self._floats)])
                self.facts.append(Fact("the operations", subject, text, sizes, note=note))

    def _arguments(self, node: fx.Node, has_bodies: bool) -> Iterator[str]:
        if node.target in (FROM_SHARDS, TO_SHARDS, MARK):
            annotation = annotation_of(str(node.args[1]))
            yield from (self._text(node.args[0]), shards_text(annotation.shards, annotation.mesh))
        elif has_bodies:  # its other operands are the dynamic sizes that they use
            yield from (self._text(x) for x in node.all_input_nodes if torch.is_tensor(example_of(x)))
        else:  # each rank has its own device, which it may name by a string or a number
            moves = node.target in ("to", "cuda")
            yield from (self._text(x) for x in node.args if not (moves and isinstance(x, str | int)))
            yield from (f"{key}={self._text(x)}" for key, x in node.kwargs.items() if key != "device")

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node) and not is_number(value):
            while value not in self._labels and value.all_input_nodes:  # from a shard to its parameter
                value = value.all_input_nodes[0]
            return self._labels.get(value, "_")
        value = example_of(value) if isinstance(value, fx.Node) else value
        if isinstance(value, _LITERALS):
            return repr(value)
        if isinstance(value, int | torch.SymInt):
            self._sizes.append(size_of(value))
            return HOLE
        if isinstance(value, float | torch.SymFloat):
            number = value if isinstance(value, float) else value.node.expr
            self._floats.append(number if getattr(number, "free_symbols", None) else float(number))
            return "a float"
        if isinstance(value, slice):
            return ":".join("" if x is None else self._text(x) for x in (value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._text, value))}]"
        return value.type if isinstance(value, torch.device) else type(value).__name__
