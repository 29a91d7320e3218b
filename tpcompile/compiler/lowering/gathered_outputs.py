"""Finds the outputs that a graph gathers."""

import operator

from torch import fx

from tpcompile.compat import aten, prims
from tpcompile.compat.compilers import numbered_outputs
from tpcompile.compiler.ir.node import move_of
from tpcompile.compiler.ir.ops import communicates, move
from tpcompile.compiler.ir.program import Program, is_tensor, value_of
from tpcompile.compiler.ir.recorder import traced_size

_COPIES = (operator.getitem, move, prims.convert_element_type.default, aten.clone.default)


def find_gathered_outputs(program: Program) -> None:
    for number, output in numbered_outputs(program.graph).items():
        node = output
        while isinstance(node, fx.Node) and not communicates(node) and _only_copies(node):
            node = node.all_input_nodes[0]
        if is_tensor(output) and communicates(node) and (each := move_of(node)).step.kind == "all_gather":
            full = value_of(node)[0]
            program.result.gathered_outputs[number] = (
                traced_size(full.numel()) * full.element_size(),
                each.source,
            )


def _only_copies(node: fx.Node) -> bool:
    return node.target in _COPIES or getattr(node.target, "is_view", False)
