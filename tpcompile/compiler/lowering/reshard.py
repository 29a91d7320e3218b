"""Inserts a move wherever an op reads a tensor in another layout than it was made in."""

import operator
from typing import Any, Literal

from torch import fx

from tpcompile.api.report import Phase
from tpcompile.compat.compilers import numbered_outputs
from tpcompile.layout import Layout, Step

from ..ir.node import Move, info, layout_of, move_of, set_info, strategy_of
from ..ir.ops import communicates, move
from ..ir.program import Program, is_tensor, is_view, phase_of, provenance, tensor_operands, value_of
from ..ir.recorder import traced_bytes
from ..ir.source import source_line
from .causes import COPIES, cause_of, maker_of


def insert_moves(program: Program) -> None:
    users = [node for node in program.graph.nodes if info(node).strategy is not None]
    uses: dict[fx.Node, list[tuple[fx.Node, Layout]]] = {}
    for user in users:
        for node, layout in _reads(user):
            uses.setdefault(node, []).append((user, layout))
    copies = {node: _Copies(program, node, reads) for node, reads in uses.items()}
    for user in users:
        _swap_operands(user, [copies[node].get(layout, user) for node, layout in _reads(user)])


def _reads(user: fx.Node) -> list[tuple[fx.Node, Layout]]:
    return list(zip(tensor_operands(user), strategy_of(user).operands, strict=True))


def _swap_operands(user: fx.Node, operands: list[fx.Node]) -> None:
    if operands != tensor_operands(user):
        queue, arguments = iter(operands), (user.args, user.kwargs)
        user.args, user.kwargs = fx.map_arg(arguments, lambda x: next(queue) if is_tensor(x) else x)


class _Copies:
    """One tensor in each layout that some op reads. A copy is made just before its first reader."""

    def __init__(self, program: Program, node: fx.Node, reads: list[tuple[fx.Node, Layout]]) -> None:
        self.program, self.origin, start = program, node, layout_of(node)
        self.nodes = {start: node}
        self.steps = info(node).routes or {}
        self.in_forward: set[Layout] = set()
        self.users: dict[Layout, list[fx.Node]] = {}  # of each copy, and of those made from it
        for user, layout in reads:
            while layout != start:
                self.users.setdefault(layout, []).append(user)
                if phase_of(node if user.op == "output" else user) == "forward":
                    self.in_forward.add(layout)
                layout = self.steps[layout].source

    def get(self, layout: Layout, user: fx.Node) -> fx.Node:
        if layout not in self.nodes:
            step = self.steps[layout]
            self.nodes[layout] = self._insert(self.get(step.source, user), step, user)
        return self.nodes[layout]

    def _insert(self, operand: fx.Node, step: Step, user: fx.Node) -> fx.Node:
        origin = self.origin
        source = source_line(origin)
        source = source_line(user) if source == "unknown" else source
        each = Move(step, cause_of(step, origin, self.users[step.target]), source, self._cargo(step))
        phase: Phase = "forward" if step.target in self.in_forward else "backward"
        before = operand.next if user.op == "output" else user
        meta = move_provenance(origin, phase)
        if phase == "forward":  # where a checkpoint keeps a product, it keeps the sum and not the addends
            meta = provenance(maker_of(origin, step.axis) if step.reduces else origin) | meta
        return insert_move(before, operand, each, value_of(origin), meta)

    def _cargo(self, step: Step) -> Literal["weight", "tokens"] | None:
        program, known = self.program, info(self.origin)
        if step.axis is None:
            return None
        is_gradient = known.is_resident and phase_of(self.origin) == "backward"
        if step.axis in program.data_axes and (known.is_weight or is_gradient):
            return "weight"
        dims = {split.dim for split in step.source.splits_on(step.axis)}
        splits_tokens = step.axis in program.sequence_axes and len(step.source.shape) - 1 not in dims
        is_activation = not known.is_weight and not known.is_resident
        return "tokens" if is_activation and (splits_tokens or step.axis in program.token_axes) else None


def move_provenance(origin: fx.Node, phase: Phase) -> dict[str, Any]:
    return provenance(origin, recomputable=False) | {"partitioner_tag": f"is_{phase}"}


def insert_move(before: fx.Node, operand: fx.Node, each: Move, full: Any, meta: dict[str, Any]) -> fx.Node:
    """Returns the moved tensor, whose value is `full`."""
    with before.graph.inserting_before(before):
        moved = before.graph.call_function(move, ([operand],))
        picked = before.graph.call_function(operator.getitem, (moved, 0))
    moved.meta.update(meta, val=[full])
    picked.meta.update(meta, val=full)
    set_info(moved, moves=(each,))
    set_info(picked, layout=each.step.target)
    return picked


def find_gathered_outputs(program: Program) -> None:
    """For the warning about a large one that nothing reads."""
    for number, output in numbered_outputs(program.graph).items():
        node = output
        while (
            isinstance(node, fx.Node) and not communicates(node) and (node.target in COPIES or is_view(node))
        ):
            node = node.all_input_nodes[0]
        if is_tensor(output) and communicates(node) and (each := move_of(node)).step.kind == "all_gather":
            program.result.gathered_outputs[number] = traced_bytes(value_of(node)[0]), each.source
