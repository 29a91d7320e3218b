"""Keeps the backward collectives whose results a rank with empty shards does not use.

After the cut, PyTorch keeps the backward nodes from the first use of a gradient on, and of those before
it only the ones that are used. So an anchor, a no-op that reads a gradient, goes in front of them all,
and is dropped after the cut.
"""

from torch import fx

from tpcompile.compiler.ir.node import info
from tpcompile.compiler.ir.program import Half, Program, is_tensor, phase_of
from tpcompile.runtime.boundary import MARK


def anchor_backward(program: Program) -> None:
    graph = program.graph
    gradients = [
        node
        for node in graph.find_nodes(op="placeholder")
        if phase_of(node) == "backward" and is_tensor(node)
    ]
    starts = (node for node in graph.nodes if info(node).collective and phase_of(node) == "backward")
    if gradients and (first := next(starts, None)):
        with graph.inserting_before(first):
            anchor = graph.call_function(MARK, (gradients[0], "anchor"))
        anchor.meta.update(val=None, partitioner_tag="must_be_in_backward")


def anchor_in_forward(node: fx.Node) -> None:
    with node.graph.inserting_after(node):
        anchor = node.graph.call_function(MARK, (node, "anchor"))
    anchor.meta.update(val=None, partitioner_tag="must_be_in_forward")


def drop_anchors(half: Half) -> None:
    graph = half.graph
    for anchor in graph.find_nodes(op="call_function", target=MARK):
        graph.erase_node(anchor)
