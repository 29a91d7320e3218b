"""Along each axis that splits both the tokens and the experts, moves the tokens to their experts and back.

With several such axes a token takes one hop along each, so it crosses the outermost, slowest link only once
for each host that wants it. How many rows travel depends on the data, so between the hops a tensor is each
rank's own, and its layout only says where it came from. `expert_code.py` writes the code of these moves.
"""

from torch import fx

from tpcompile.api.report import Phase
from tpcompile.layout import Axis, Layout, Step

from ..ir.mixtures import Mixture, mixtures_of, token_arguments, token_results
from ..ir.node import Move, Routing, info, layout_of, set_info, strategy_of
from ..ir.program import Program, arg, named_arguments, phase_of, provenance, results_of, value_of
from ..ir.source import module_of, source_line
from .reshard import insert_move, move_provenance

_CARGO = {"ids": "choices", "scores": "scores", "x": "tokens", "dy": "gradients"}


def dispatch_tokens(program: Program) -> None:
    for mixture in mixtures_of(program.graph):
        if info(mixture.forward).is_expert_op and (axes := dispatch_axes(program, mixture)):
            _Dispatch(mixture, axes).run()


def expert_layout(forward: fx.Node) -> Layout:
    """Of `w_out`, which is [experts, features, width]."""
    return layout_of(named_arguments(forward)["w_out"])


def dispatch_axes(program: Program, mixture: Mixture) -> list[Axis]:
    experts = {
        axis for split in expert_layout(mixture.forward).splits if split.dim == 0 for axis in split.axes
    }
    return [
        axis for axis in program.mesh.axes if axis in experts & {*strategy_of(mixture.sort).operands[0].axes}
    ]


class _Dispatch:
    def __init__(self, mixture: Mixture, axes: list[Axis]) -> None:
        self.mixture, self.axes = mixture, axes
        self.routes: list[fx.Node] = []  # one for each hop
        self.sent: dict[fx.Node, fx.Node] = {}
        self.place = f" in {module}" if (module := module_of(mixture.forward)) else ""

    def run(self) -> None:
        sort = self.mixture.sort
        ids = arg(sort, 0)
        for hop, axis in enumerate(self.axes):
            cause = f"the ranks count the tokens for each other's experts{self.place}"
            routing = Routing("count", tuple(self.axes[hop:]), expert_layout(self.mixture.forward))
            self.routes.append(self._move(sort, ids, axis, routing, cause, None))
            ids = self._hop(sort, ids, hop, "out", "choices")
        sort.update_arg(0, ids)
        sort.update_kwarg("route", self.routes[-1])
        for node in self.mixture.readers:
            for name in token_arguments(node):
                operand = named_arguments(node)[name]
                node.replace_input_with(operand, self._out(operand, node, _CARGO.get(name, "gradients")))
        for node in self.mixture.readers:
            for number, result in results_of(node).items():
                if number in token_results(node) and result.users:
                    self._back(result, "outputs" if node is self.mixture.forward else "gradients")

    def _out(self, operand: fx.Node, reader: fx.Node, cargo: str) -> fx.Node:
        if operand not in self.sent:
            moved = operand
            for hop in range(len(self.axes)):
                moved = self._hop(reader, moved, hop, "out", cargo)
            self.sent[operand] = moved
        return self.sent[operand]

    def _back(self, result: fx.Node, cargo: str) -> None:
        """As late as can be, so that the tokens for the weights' gradients are sent before."""
        users, moved = list(result.users), result
        set_info(result, is_private=True)
        for hop in reversed(range(len(self.axes))):
            moved = self._hop(min(users), moved, hop, "back", cargo, like=result)
        set_info(moved, is_private=False, labels=info(result).labels, position=info(result).position)
        for user in users:
            user.replace_input_with(result, moved)

    def _hop(
        self, before: fx.Node, operand: fx.Node, hop: int, way: str, cargo: str, like: fx.Node | None = None
    ) -> fx.Node:
        cause = f"the {cargo} {'go to' if way == 'out' else 'return from'} the experts{self.place}"
        routing = Routing(way, is_repeated=cargo == "tokens")  # type: ignore[arg-type]
        moved = self._move(before, operand, self.axes[hop], routing, cause, self.routes[hop], like)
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
        route: fx.Node | None,
        like: fx.Node | None = None,
    ) -> fx.Node:
        layout, origin = layout_of(operand), like or before
        phase: Phase = phase_of(origin)
        step = Step("all_to_all", axis, layout, layout)
        each = Move(step, cause, source_line(self.mixture.forward), routing=routing)
        moved = insert_move(before, operand, each, value_of(operand), move_provenance(origin, phase))
        set_info(moved, is_private=True)
        if route is not None:
            arg(moved, 0).update_kwarg("route", route)
        return moved
