"""Inserts a move wherever an op reads a tensor in another layout than it was made in."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..layout import Layout, Step
from ..runtime.annotation import annotation_of
from ..runtime.boundary import FROM_SHARDS, TO_SHARDS
from ..source import source_line
from .costs import cheapest_routes
from .program import Program, arg, constrain, is_tensor, phase_of, provenance, tensor_operands, value_of

# What each role is called when it is read, and when it is written.
_STORED = {
    "weight": ("a weight", "a weight's gradient"),
    "cache": ("the cache", "the cache"),
    "value": ("a sharded input", "a sharded output"),
}


class Move(NamedTuple):
    step: Step
    cause: str
    source: str


def move(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The node that takes each tensor through its entry of `meta["moves"]`, with one collective for all."""
    return list(tensors)


def communicates(node: fx.Node) -> bool:
    return node.target is move and node.meta["moves"][0].step.communicates


def reshard(program: Program) -> None:
    users = [node for node in program.graph.nodes if "strategy" in node.meta]
    uses: dict[fx.Node, list[tuple[fx.Node, Layout]]] = {}
    for user in users:
        for node, layout in _reads(user):
            uses.setdefault(node, []).append((user, layout))
    copies = {node: _Copies(node, reads) for node, reads in uses.items()}
    for user in users:
        _swap_operands(user, [copies[node].get(layout, user) for node, layout in _reads(user)])


def _reads(user: fx.Node) -> list[tuple[fx.Node, Layout]]:
    return list(zip(tensor_operands(user), user.meta["strategy"].operands, strict=True))


def _swap_operands(user: fx.Node, operands: list[fx.Node]) -> None:
    if operands != tensor_operands(user):
        queue = iter(operands)
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda n: next(queue) if is_tensor(n) else n
        )


class _Copies:
    """One tensor in each layout that some op reads. A copy is made just before its first reader."""

    def __init__(self, node: fx.Node, reads: list[tuple[fx.Node, Layout]]) -> None:
        self.origin, start = node, node.meta["layout"]
        self.nodes = {start: node}
        self.steps = cheapest_routes(node.meta["tariff"], start, tuple(dict.fromkeys(x for _, x in reads)))[1]
        self.in_forward: set[Layout] = set()
        for user, layout in reads:
            while layout != start and phase_of(node if user.op == "output" else user) == "forward":
                self.in_forward.add(layout)
                layout = self.steps[layout].source

    def get(self, layout: Layout, user: fx.Node) -> fx.Node:
        if layout not in self.nodes:
            step = self.steps[layout]
            self.nodes[layout] = self._insert(self.get(step.source, user), step, user)
        return self.nodes[layout]

    def _insert(self, operand: fx.Node, step: Step, user: fx.Node) -> fx.Node:
        origin, whole = self.origin, value_of(self.origin)
        meta = provenance(origin, recomputable=False)
        meta["partitioner_tag"] = "is_forward" if step.target in self.in_forward else "is_backward"
        cause = (
            f"{_name(_maker(origin))} is [{step.source}], and {_name(_reader(user))} needs [{step.target}]"
        )
        source = source_line(origin if origin.meta.get("stack_trace") else user)
        with user.graph.inserting_before(operand.next if user.op == "output" else user):
            moved = user.graph.call_function(move, ([operand],))
            picked = user.graph.call_function(operator.getitem, (moved, 0))
        moved.meta.update(meta, val=[whole], moves=[Move(step, cause, source)])
        picked.meta.update(meta, val=whole, layout=step.target)
        return picked


def _only_renames(node: fx.Node) -> bool:
    rule = node.meta.get("rule")
    return node.target in (operator.getitem, move) or (rule is not None and rule.is_view)


def _maker(node: fx.Node) -> fx.Node:
    while _only_renames(node):
        node = node.all_input_nodes[0]
    return node


def _reader(node: fx.Node) -> fx.Node:
    while _only_renames(node) and node.users:
        node = next(iter(node.users))
    return node


def _name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "the output" if node.op == "output" else "an input"
    if node.target in (FROM_SHARDS, TO_SHARDS):
        return _STORED[annotation_of(arg(node, 1)).role][node.target is TO_SHARDS]
    return (
        "a mark" if node.target is constrain else getattr(node.target, "__name__", "an op").partition(".")[0]
    )
