"""Reports the collectives that the model calls itself and that run as they were written."""

import math

import torch

from tpcompile.api.report import Collective
from tpcompile.compat import tree_leaves
from tpcompile.compiler.ir.program import (
    Half,
    is_foreign_call,
    name_of,
    named_arguments,
    nodes_inside,
    tensor_operands,
    value_of,
)
from tpcompile.compiler.ir.recorder import traced_size
from tpcompile.compiler.ir.source import source_line

from .groups import axis_name

_KINDS = {
    "all_reduce": "all_reduce",
    "reduce_scatter": "reduce_scatter",
    "all_gather": "all_gather",
    "all_to_all": "all_to_all",
    "alltoall": "all_to_all",
}


def report_foreign(half: Half) -> None:
    program, phase = half.program, half.phase
    for node in half.graph.nodes:
        for call in filter(is_foreign_call, (node, *nodes_inside(node))):
            name = name_of(call.target)
            kind = next((kind for word, kind in _KINDS.items() if word in name), name)
            size = max(_bytes(value_of(call)), _bytes([value_of(x) for x in tensor_operands(call)]))
            axis = axis_name(program, str(named_arguments(call).get("group_name")))
            place = "" if call is node else f" in a body of {node.target}"
            cause = f"the model calls it{place}, and it runs as written"
            program.result.plan.foreign.append(Collective(kind, phase, size, axis, source_line(call), cause))


def _bytes(value: object) -> int:
    tensors = (x for x in tree_leaves(value) if isinstance(x, torch.Tensor))
    return sum(math.prod(map(traced_size, x.shape)) * x.element_size() for x in tensors)
