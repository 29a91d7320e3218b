"""The ops of one mixture of experts, in the joint graph."""

import math
from typing import NamedTuple

from torch import fx

from tpcompile.experts.ops import ALL_SLOTS, EXPERTS_BACKWARD, EXPERTS_FORWARD, EXPERTS_OUTER, SORT_SCORES
from tpcompile.layout import Layout

from .node import layout_of
from .program import arg, named_arguments, results_of

WEIGHTS = ("w_in", "w_up", "b_in", "w_out", "b_out")


class Mixture(NamedTuple):
    sort: fx.Node
    forward: fx.Node
    readers: list[fx.Node]  # of the sorted slots, `forward` among them, in the graph's order

    @property
    def members(self) -> list[fx.Node]:
        return [self.sort, *self.readers]


def mixture_of(forward: fx.Node) -> Mixture:
    order = named_arguments(forward)["order"]
    hidden = results_of(forward).get(1)
    backward = [user for user in (hidden.users if hidden else ()) if user.target is EXPERTS_BACKWARD]
    gradients = {arg(node, 0) for node in backward}

    def belongs(node: fx.Node) -> bool:
        if node.target is SORT_SCORES:
            return any(map(belongs, node.users))
        if node.target is EXPERTS_OUTER:
            rows, tokens = arg(node, 0), arg(node, 1)
            return tokens in gradients if rows.target is SORT_SCORES else arg(rows, 0) in backward
        return node is forward or node in backward

    is_shared = sum(user.target is EXPERTS_FORWARD for user in order.users) > 1
    return Mixture(arg(order, 0), forward, sorted(x for x in order.users if not is_shared or belongs(x)))


def mixtures_of(graph: fx.Graph) -> list[Mixture]:
    return [mixture_of(node) for node in graph.find_nodes(op="call_function", target=EXPERTS_FORWARD)]


def expert_layout(forward: fx.Node) -> Layout:
    """That of `w_out`, which is [experts, features, width]."""
    return layout_of(named_arguments(forward)["w_out"])


def chance_of_any(experts: int, share: float, choices: int) -> float:
    """That a token which chooses at random takes any expert from a share of them."""
    return 1 - math.prod(max(0.0, 1 - share * experts / max(1, experts - k)) for k in range(choices))


def token_arguments(node: fx.Node) -> list[str]:
    """The names of a member's operands that have a row for each token."""
    given = named_arguments(node)
    names = ("ids", "scores", "x", "dy") + ("tokens",) * (given.get("choices") != ALL_SLOTS)
    return [name for name in names if name in given]


def token_results(node: fx.Node) -> range:
    """And the numbers of such results."""
    return range({EXPERTS_FORWARD: 1, EXPERTS_BACKWARD: 2}.get(node.target, 0))  # type: ignore[call-overload]
