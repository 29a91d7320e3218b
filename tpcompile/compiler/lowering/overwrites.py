"""Keeps backward from recomputing anything from an input that forward has since overwritten.

PyTorch's partitioner would, with a wrong gradient and no error. It is given a copy of the input instead.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tpcompile.compat import aten, on_fake_tensors, overwritten_inputs
from tpcompile.compiler.ir.program import Program, arg, insert_before, phase_of, value_of

from .unused_collectives import anchor_in_forward


@torch.library.custom_op("tpcompile::old_value", mutates_args=())
def _old_value(x: torch.Tensor) -> torch.Tensor:
    """Inductor would remove a `clone`."""
    return x.clone()


_old_value.register_fake(torch.clone)
_OLD_VALUE = torch.ops.tpcompile.old_value.default


def keep_old_values(program: Program) -> None:
    graph = program.graph
    inputs = graph.find_nodes(op="placeholder")
    if all(phase_of(node) == "forward" for node in inputs):
        return
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {arg(write, 0) for write in writes if phase_of(write) == "forward"}
    written.update(overwritten_inputs(graph))
    needed = _behind_backward(graph) if written else set()
    for node in (node for node in inputs if node in written):
        if readers := [user for user in node.users if user in needed and user not in writes]:
            with on_fake_tensors(program.fake_mode):
                old = insert_before(inputs[-1].next, _OLD_VALUE, (node,), value_of(node).clone())
            old.meta.update(partitioner_tag="is_forward", recompute=CheckpointPolicy.MUST_SAVE)
            anchor_in_forward(old)  # on a rank with empty shards, only backward may read it
            for reader in readers:
                reader.replace_input_with(node, old)


def _behind_backward(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "output" and (phase_of(node) == "backward" or not found.isdisjoint(node.users)):
            found.add(node)
    return found
