"""Along each axis that splits both the tokens and the experts, moves the tokens to their experts and back.

With several such axes a token takes one hop along each, so it crosses the outermost, slowest link only once
for each host that wants it. How many rows travel depends on the data, so between the hops a tensor is each
rank's own, and its layout only says where it came from. `expert_code.py` writes the code of these moves.

In parts, each part of the tokens has a route and a copy of the experts' ops, and their results are added.
"""

import operator

from torch import fx

from tpcompile.experts.ops import EXPERTS_OUTER
from tpcompile.layout import Axis, Layout, Step

from ..ir.mixtures import Mixture, expert_layout, mixtures_of, token_arguments, token_results
from ..ir.node import Move, Routing, info, layout_of, set_info
from ..ir.ops import add_parts
from ..ir.program import (
    Program,
    arg,
    insert_before,
    named_arguments,
    phase_of,
    provenance,
    restore_order,
    results_of,
    value_of,
)
from ..ir.source import module_of, source_line
from ..overlap.experts import count_parts
from .reshard import insert_move, move_provenance

_CARGO = {"scores": "scores", "x": "tokens"}


def dispatch_tokens(program: Program) -> None:
    for mixture in (each for each in mixtures_of(program.graph) if info(each.forward).is_expert_op):
        splits = (split for split in expert_layout(mixture.forward).splits if split.dim == 0)
        shared = {axis for split in splits for axis in split.axes} & {*layout_of(arg(mixture.sort, 0)).axes}
        if axes := [axis for axis in program.mesh.axes if axis in shared]:
            parts = _in_parts(mixture, count_parts(program, mixture, axes))
            dispatches = [_Dispatch(part, parts, axes) for part in parts]
            for step in (_Dispatch.count, _Dispatch.send, _Dispatch.bring_back):
                for dispatch in dispatches:
                    step(dispatch)
    if any(info(node).is_private for node in program.graph.nodes):
        restore_order(program.graph)


def _leaving(node: fx.Node) -> list[fx.Node]:
    """Those of a member's results that the rest of the graph reads."""
    if node.target is EXPERTS_OUTER:
        return [node]
    return [result for number, result in results_of(node).items() if number in token_results(node)]


def _in_parts(mixture: Mixture, count: int) -> list[Mixture]:
    graph = mixture.forward.graph
    picks = [pick for node in mixture.members for pick in node.users if pick.target is operator.getitem]
    nodes = sorted([*mixture.members, *picks])
    copies = [{node: node for node in nodes}]
    for _ in range(1, count):
        own: dict[fx.Node, fx.Node] = {}
        for node in nodes:
            last = copies[-1][node]
            with graph.inserting_after(max([last, *results_of(last).values(), *own.values()])):
                own[node] = graph.node_copy(node, lambda x: own.get(x, x))  # noqa: B023
        copies.append(own)
    for result in (x for node in mixture.readers for x in _leaving(node) if x.users and count > 1):
        users, addends = list(result.users), [own[result] for own in copies]
        total = insert_before(min(users), add_parts, (addends,), value_of(result), like=result)
        set_info(total, layout=layout_of(result), is_weight=info(result).is_weight)
        for addend in addends:
            set_info(addend, is_private=True)
        for user in users:
            user.replace_input_with(result, total)
    return [
        Mixture(own[mixture.sort], own[mixture.forward], [own[x] for x in mixture.readers]) for own in copies
    ]


class _Dispatch:
    def __init__(self, mixture: Mixture, parts: list[Mixture], axes: list[Axis]) -> None:
        self.mixture, self.first, self.axes = mixture, parts[0], axes
        self.part, self.parts = parts.index(mixture), len(parts)
        self.routes: list[fx.Node] = []  # one for each hop
        self.place = f" in {module}" if (module := module_of(mixture.forward)) else ""

    def count(self) -> None:
        sort, anchor = self.mixture.sort, self.first.sort
        ids, experts = arg(sort, 0), expert_layout(self.mixture.forward)
        for hop, axis in enumerate(self.axes):
            cause = f"the ranks count the tokens for each other's experts{self.place}"
            part = (0, 1) if hop else (self.part, self.parts)
            routing = Routing("count", tuple(self.axes[hop:]), experts, part)
            self.routes.append(self._move(anchor, ids, axis, routing, cause))
            ids = self._hop(anchor, ids, hop, "choices")
        sort.update_arg(0, ids)
        sort.update_kwarg("route", self.routes[-1])

    def send(self) -> None:
        sent: dict[fx.Node, fx.Node] = {}
        for node, anchor in zip(self.mixture.readers, self.first.readers, strict=True):
            for name in token_arguments(node):
                if (operand := named_arguments(node)[name]) not in sent:
                    sent[operand] = operand
                    for hop in range(len(self.axes)):
                        sent[operand] = self._hop(anchor, sent[operand], hop, _CARGO.get(name, "gradients"))
                node.replace_input_with(operand, sent[operand])

    def bring_back(self) -> None:
        """As late as can be, so that the tokens for the weights' gradients are sent before."""
        for node in (node for node in self.mixture.readers if node.target is not EXPERTS_OUTER):
            for result in (x for x in _leaving(node) if x.users):
                users, moved = list(result.users), result
                for hop in reversed(range(len(self.axes))):
                    cargo = "outputs" if node is self.mixture.forward else "gradients"
                    moved = self._hop(min(users), moved, hop, cargo, returning=result)
                set_info(moved, is_private=self.parts > 1, position=info(result).position)
                set_info(result, is_private=True)
                for user in users:
                    user.replace_input_with(result, moved)

    def _hop(
        self, before: fx.Node, operand: fx.Node, hop: int, cargo: str, returning: fx.Node | None = None
    ) -> fx.Node:
        cause = f"the {cargo} {'return from' if returning else 'go to'} the experts{self.place}"
        routing = Routing("back" if returning else "out", is_repeated=cargo == "tokens")
        moved = self._move(before, operand, self.axes[hop], routing, cause, returning)
        arg(moved, 0).update_kwarg("route", self.routes[hop])
        if cargo != "choices" and phase_of(moved) == "forward":  # a checkpoint keeps the route, and no more
            for node in (moved, arg(moved, 0)):
                node.meta.update(provenance(self.mixture.forward) | node.meta)
        return moved

    def _move(
        self,
        before: fx.Node,
        operand: fx.Node,
        axis: Axis,
        routing: Routing,
        cause: str,
        like: fx.Node | None = None,
    ) -> fx.Node:
        layout: Layout = layout_of(operand)
        step, origin = Step("all_to_all", axis, layout, layout), like or before
        each = Move(step, cause, source_line(self.mixture.forward), routing=routing)
        moved = insert_move(
            before, operand, each, value_of(operand), move_provenance(origin, phase_of(origin))
        )
        set_info(arg(moved, 0), parts=self.parts)
        set_info(moved, is_private=True)
        return moved
