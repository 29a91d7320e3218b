"""Merges collectives that do not depend on each other: small ones, and those of a layer's weights."""

from collections.abc import Hashable

from torch import fx

from ..cost.weights import bucket_bytes, moved_bytes, weight_gathers
from ..ir.node import info, move_of, set_info
from ..ir.ops import communicates
from ..ir.program import Program, arg, mutates, phase_of, restore_order, value_of

SMALL_BYTES = 4 << 20
BUCKET_BYTES = 32 << 20
# In shared memory a collective costs about as much as a copy, and a bucket adds two of those.
SMALL_PEER_BYTES = 64 << 10


def bucket(program: Program) -> None:
    program.bucket_bytes, gathers = bucket_bytes(program.graph), weight_gathers(program.graph)
    buckets = [nodes for nodes in _buckets(program, gathers) if len(nodes) > 1]
    for nodes in buckets:
        # Weights are there from the start. Other values have to be waited for.
        merged, *others = nodes if nodes[0] in gathers else (nodes[-1], *nodes[:-1])
        for node in others:
            (picked,) = node.users
            picked.args = (merged, len(info(merged).moves))
            merged.args = ([*arg(merged, 0), *arg(node, 0)],)
            merged.meta["val"] = value_of(merged) + value_of(node)
            set_info(merged, moves=info(merged).moves + info(node).moves)
            program.graph.erase_node(node)
    for first, *_ in (nodes for nodes in reversed(buckets) if nodes[0] in gathers):
        _pull_up_operands(first)
    if buckets:
        restore_order(program.graph)


def _pull_up_operands(node: fx.Node) -> None:
    stack = [(operand, False) for operand in reversed(node.all_input_nodes)]
    while stack:
        each, has_operands = stack.pop()
        if each > node and has_operands:
            node.prepend(each)
        elif each > node:
            stack += [(each, True), *((operand, False) for operand in reversed(each.all_input_nodes))]


def _buckets(program: Program, gathers: dict[fx.Node, int]) -> list[list[fx.Node]]:
    # If one collective feeds another, the longest chain of collectives after it is longer. So those with
    # chains of equal length are independent.
    chain: dict[fx.Node, int] = {}
    for node in reversed(program.graph.nodes):
        chain[node] = max((chain[user] + communicates(user) for user in node.users), default=0)
    buckets: list[list[fx.Node]] = []
    filling: dict[Hashable, tuple[list[fx.Node], int]] = {}
    of_weights = program.bucket_bytes
    for node in program.graph.nodes:
        if mutates(node):
            filling.clear()  # no read may be delayed past a write
        elif communicates(node):
            step, size = move_of(node).step, moved_bytes(node)
            is_weight, dtype = move_of(node).cargo == "weight", value_of(node)[0].dtype
            largest, limit = (of_weights, of_weights) if is_weight else (SMALL_BYTES, BUCKET_BYTES)
            if is_weight and step.axis in program.peer_axes:
                largest = SMALL_PEER_BYTES
            if size > largest:
                continue
            place = gathers.get(node, (phase_of(node), chain[node], info(node).part))
            key = (place, is_weight, step.kind, step.axis, step.source.reduction, dtype)
            members, held = filling.get(key, ([], limit))
            if held + size > limit or not members:
                buckets.append(members := [])
                held = 0
            members.append(node)
            filling[key] = (members, held + size)
    return buckets
