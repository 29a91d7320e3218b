"""Keeps PyTorch's partitioner from two mistakes as it cuts the joint graph into forward and backward.

Both fixes use anchors: no-ops that read a value in a given half, and that are dropped after the cut.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tpcompile.api.report import Phase
from tpcompile.compat import aten, on_fake_tensors
from tpcompile.compat.compilers import overwritten_inputs
from tpcompile.runtime.boundary import MARK

from ..ir.node import info
from ..ir.program import Half, Program, arg, insert_before, is_tensor, phase_of, value_of


def anchor_backward(program: Program) -> None:
    """Keeps the backward collectives whose results a rank with empty shards does not use.

    The partitioner keeps the backward nodes from the first use of a gradient on, and of those before it
    only the ones that are used. So an anchor that reads a gradient goes in front of them all.
    """
    backward = [node for node in program.graph.nodes if phase_of(node) == "backward"]
    gradient = next((node for node in backward if node.op == "placeholder" and is_tensor(node)), None)
    if gradient and (first := next((node for node in backward if info(node).collective), None)):
        _anchor(first, gradient, "backward")


def _anchor(before: fx.Node, node: fx.Node, phase: Phase) -> None:
    with node.graph.inserting_before(before):
        anchor = node.graph.call_function(MARK, (node, "anchor"))
    anchor.meta.update(val=None, partitioner_tag=f"must_be_in_{phase}")


def drop_anchors(half: Half) -> None:
    for anchor in half.graph.find_nodes(op="call_function", target=MARK):
        half.graph.erase_node(anchor)


@torch.library.custom_op("tpcompile::kept_copy", mutates_args=())
def kept_copy(x: torch.Tensor) -> torch.Tensor:
    """Inductor would remove a `clone`."""
    return x.clone()


kept_copy.register_fake(torch.clone)
_KEPT_COPY = torch.ops.tpcompile.kept_copy.default


def keep_old_values(program: Program) -> None:
    """Gives backward a copy of each input that forward overwrites.

    The partitioner would recompute from the overwritten input, with a wrong gradient and no error.
    """
    graph = program.graph
    inputs = graph.find_nodes(op="placeholder")
    if not program.has_backward:
        return
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {arg(write, 0) for write in writes if phase_of(write) == "forward"}
    written.update(overwritten_inputs(graph))
    needed = _behind_backward(graph) if written else set()
    for node in (node for node in inputs if node in written):
        if readers := [user for user in node.users if user in needed and user not in writes]:
            with on_fake_tensors(program.fake_mode):
                old = insert_before(inputs[-1].next, _KEPT_COPY, (node,), value_of(node).clone())
            old.meta.update(partitioner_tag="is_forward", recompute=CheckpointPolicy.MUST_SAVE)
            _anchor(old.next, old, "forward")  # on a rank with empty shards, only backward may read it
            for reader in readers:
                reader.replace_input_with(node, old)


def _behind_backward(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "output" and (phase_of(node) == "backward" or not found.isdisjoint(node.users)):
            found.add(node)
    return found
