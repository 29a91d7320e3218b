"""Merges small collectives that do not depend on each other, such as the sums of the norms' gradients."""

from collections.abc import Hashable

from torch import fx

from ..ir.node import info, move_of, set_info
from ..ir.ops import communicates
from ..ir.program import Program, arg, mutates, phase_of, restore_order, value_of

SMALL_BYTES = 4 << 20
BUCKET_BYTES = 32 << 20


def bucket(program: Program) -> None:
    buckets = [nodes for nodes in _buckets(program.graph) if len(nodes) > 1]
    for *others, last in buckets:
        for node in others:
            (picked,) = node.users
            picked.args = (last, len(info(last).moves))
            last.args = ([*arg(last, 0), *arg(node, 0)],)
            last.meta["val"] = value_of(last) + value_of(node)
            set_info(last, moves=info(last).moves + info(node).moves)
            program.graph.erase_node(node)
    if buckets:
        restore_order(program.graph)


def _buckets(graph: fx.Graph) -> list[list[fx.Node]]:
    # If one collective feeds another, the longest chain of collectives after it is longer. So those with
    # chains of equal length are independent.
    chain: dict[fx.Node, int] = {}
    for node in reversed(graph.nodes):
        chain[node] = max((chain[user] + communicates(user) for user in node.users), default=0)
    buckets: list[list[fx.Node]] = []
    filling: dict[Hashable, tuple[list[fx.Node], int]] = {}
    for node in graph.nodes:
        if mutates(node):
            filling.clear()  # no read may be delayed past a write
        elif communicates(node):
            step, dtype = move_of(node).step, value_of(node)[0].dtype
            share = step.source.gathered(move_of(node).axis).largest_share
            size = round(step.source.nominal_elements * share) * dtype.itemsize
            if size <= SMALL_BYTES:
                place = (phase_of(node), chain[node], info(node).part)
                key = (place, step.kind, step.axis, step.source.reduction, dtype)
                members, held = filling.get(key, ([], BUCKET_BYTES))
                if held + size > BUCKET_BYTES:
                    buckets.append(members := [])
                    held = 0
                members.append(node)
                filling[key] = (members, held + size)
    return buckets
