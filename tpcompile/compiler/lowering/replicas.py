"""Keeps replicas equal on GPUs, where two runs of the same ops need not give the same bits.

Inductor's deterministic mode has every rank add in the same order. Two risks remain, and for both the ranks
take the first rank's result:

- A choice among floats, such as a router's top-k, on which split work depends. One differing bit could flip
  it on one rank, and the ranks would then sum rows that belong to different tokens.
- A result behind which lies a sum by atomic additions, such as a replicated embedding's gradient. The
  replicas of that weight would drift apart.
"""

import operator
from collections.abc import Iterable

from torch import fx

from tpcompile.compat import aten
from tpcompile.layout import Axis, plan_reshard
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

from ..ir.node import Move, info, layout_of, move_of
from ..ir.ops import communicates
from ..ir.program import (
    Program,
    arg,
    has_data_dependent_size,
    is_foreign_collective,
    is_tensor,
    name_of,
    named_arguments,
    phase_of,
    results_of,
    value_of,
)
from ..ir.source import source_line
from .reshard import insert_move, move_provenance

Axes = frozenset[Axis]

_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "mode")
_ATOMIC_SUMS = ("scatter_add", "scatter_reduce", "index_add", "index_reduce", "cumsum", "bincount")
_PUTS = ("index_put", "_unsafe_index_put", "put", "_unsafe_masked_index_put_accumulate")
_UNORDERED = "it follows from a sum in no fixed order"
_NO_AXES: Axes = frozenset()


def equalize_replicas(program: Program) -> None:
    nodes = list(program.graph.nodes)
    # With collectives of its own, a model may give its ranks different values on purpose.
    if not may_differ(program) or any(map(is_foreign_collective, nodes)):
        return
    feeds, in_use = _axes_downstream(nodes), _NO_AXES.union(*map(_axes_of, nodes))
    is_local: dict[fx.Node, bool] = {}  # a shard that counts as replicated, such as a cache's
    may_vary: dict[fx.Node, Axes] = {}  # the axes along which copies of the value may differ
    keys = _keys_of_floats(nodes)
    for node in nodes:
        inputs = node.all_input_nodes
        reads_a_shard = node.target is not FROM_SHARDS and any(is_local.get(x) for x in inputs)
        is_local[node] = node.target is TO_SHARDS or reads_a_shard
        if node.op == "output" or node.target is TO_SHARDS:
            for result in (x for x in inputs if may_vary.get(x)):
                _take_from_first_rank(result, may_vary[result], [node], _UNORDERED)
        if is_local[node]:
            continue
        axes = _NO_AXES.union(*(may_vary.get(x, ()) for x in inputs)) - _exchanged_along(node)
        if _sums_in_any_order(node):
            axes |= feeds[node] if phase_of(node) == "forward" else in_use
        may_vary[node] = axes - _axes_of(node)
        if (choice := _choice_made_by(node, keys)) and (axes := feeds[choice] - _axes_of(choice)):
            _take_from_first_rank(choice, axes, list(choice.users), "split work depends on its choice")


def may_differ(program: Program) -> bool:
    """On CPUs, equal ops on equal values give equal bits."""
    return program.mesh.device_type != "cpu"


def _axes_of(node: fx.Node) -> Axes:
    """Those along which ranks hold different parts of it."""
    return frozenset(layout_of(node).axes) if info(node).layout is not None else _NO_AXES


def _exchanged_along(node: fx.Node) -> Axes:
    return frozenset([move_of(node).axis]) if communicates(node) else _NO_AXES


def _axes_downstream(nodes: list[fx.Node]) -> dict[fx.Node, Axes]:
    """For each node, the axes that split something computed from it. Other code may differ by rank."""
    feeds: dict[fx.Node, Axes] = {}
    for node in reversed(nodes):
        users = (user for user in node.users if user.target is not FROM_SHARDS)
        feeds[node] = _axes_of(node).union(*map(feeds.__getitem__, users))
    return feeds


def _aten_name(node: fx.Node) -> str:
    return name_of(node.target) if getattr(node.target, "namespace", None) == aten.name else ""


def _reads_floats(node: fx.Node) -> bool:
    return is_tensor(arg(node, 0)) and value_of(arg(node, 0)).is_floating_point()


def _sums_in_any_order(node: fx.Node) -> bool:
    """Backward ops that nothing decomposes are kernels of libraries, and many of those add atomically."""
    name = _aten_name(node)
    adds = name in _ATOMIC_SUMS or (name in _PUTS and named_arguments(node).get("accumulate", True))
    return (adds or name.endswith("_backward")) and _reads_floats(node)


def _keys_of_floats(nodes: list[fx.Node]) -> set[fx.Node]:
    """Integers made from the bits of floats. Torch 2.16 turns a small top-k into argmaxes of such keys."""
    keys: set[fx.Node] = set()
    for node in nodes:
        if not is_tensor(node) or value_of(node).is_floating_point() or _aten_name(node) in _CHOICES:
            continue
        is_bit_cast = node.target is aten.view.dtype and _reads_floats(node)
        if is_bit_cast or not keys.isdisjoint(node.all_input_nodes):
            keys.add(node)
    return keys


def _choice_made_by(node: fx.Node, keys: set[fx.Node]) -> fx.Node | None:
    """The indices that it picks, unless its operand has the same bits everywhere by construction."""
    name = _aten_name(node)
    compares_floats = name in _CHOICES and (_reads_floats(node) or arg(node, 0) in keys)
    if not compares_floats or _is_input_or_collective(arg(node, 0)):
        return None
    return node if name.startswith("arg") else results_of(node).get(1)


def _is_input_or_collective(node: fx.Node) -> bool:
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = arg(node, 0)
    return node.op == "placeholder" or communicates(node)


def _take_from_first_rank(node: fx.Node, axes: Iterable[Axis], users: list[fx.Node], why: str) -> None:
    """The others' copies become zeros, and all are summed."""
    layout = info(node).layout
    if layout is None or layout.reduction != "sum" or has_data_dependent_size(value_of(node)):
        return
    partial, agreed = layout.with_partial([*layout.partial, *axes], "sum"), node
    maker = arg(node, 0) if node.target is operator.getitem else node
    cause = f"{_aten_name(maker) or 'a result'} is taken from the first rank, since {why}"
    meta = move_provenance(node, phase_of(node))
    for step in (*plan_reshard(layout, partial), *plan_reshard(partial, layout)):
        agreed = insert_move(agreed.next, agreed, Move(step, cause, source_line(node)), value_of(node), meta)
    for user in users:
        user.replace_input_with(node, agreed)
