"""The forward values that backward makes again and does not keep. The same code reads both kinds of graph."""

import operator
from collections.abc import Callable, Container

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .node import info
from .program import arg, draws_randomly, is_foreign_collective, is_tensor, mutates, phase_of, value_of

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTED and phase_of(node) == "forward"


def can_run_again(node: fx.Node) -> bool:
    has_tensors = is_tensor(node) or isinstance(value_of(node), list | tuple)
    has_effects = mutates(node) or draws_randomly(node) or is_foreign_collective(node)
    is_unique = "unbacked_bindings" in node.meta or info(node).communicates_inside
    is_plain_call = node.op == "call_function" and getattr(node.target, "namespace", None) != "higher_order"
    return is_plain_call and has_tensors and not has_effects and not is_unique and phase_of(node) == "forward"


def leaves_its_checkpoint(node: fx.Node) -> bool:
    """Such a value is the input of what follows, which is all that a checkpoint is meant to keep."""
    region = node.meta.get("ac_graph_id")
    readers = (user for user in node.users if phase_of(user) == "forward" and user.op != "output")
    return is_tensor(node) and any(
        user.meta.get("ac_graph_id") != region for user in readers if not _is_a_size(user)
    )


def _is_a_size(node: fx.Node) -> bool:
    return isinstance(value_of(node), int | torch.SymInt)


def transient_nodes(
    graph: fx.Graph,
    gathers: Container[fx.Node],
    is_kept: Callable[[fx.Node], bool],
    is_heavy: Callable[[fx.Node], bool],
) -> set[fx.Node]:
    """`gathers`, what light ops make of their results alone, and the inside of each checkpoint."""
    gathered, constants, inside = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for node in filter(can_run_again, graph.nodes):
        operands = {x for x in node.all_input_nodes if not _is_a_size(x)}
        if is_kept(node):
            continue
        if node not in gathers and operands <= constants:
            constants.add(node)
        elif node in gathers or (operands - constants <= gathered and not is_heavy(node)):
            gathered.add(node)
        is_picked = node.target is operator.getitem
        is_inside = arg(node, 0) in inside if is_picked else is_checkpointed(node)
        if is_inside and not leaves_its_checkpoint(node):
            inside.add(node)
    return gathered | inside
