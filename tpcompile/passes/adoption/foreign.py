"""Reports the collectives that the model brought and that run as they were written."""

import math

import torch
from torch import fx

from ...report import Collective, Phase
from ...source import source_line
from ...torch_internals import tree_leaves
from ..program import Program, is_foreign_collective, named_arguments, tensor_operands, value_of
from ..recorder import traced_size
from .groups import axis_name

_KINDS = {
    "all_reduce": "all_reduce",
    "reduce_scatter": "reduce_scatter",
    "all_gather": "all_gather",
    "all_to_all": "all_to_all",
    "alltoall": "all_to_all",
}


def report_foreign(program: Program, half: fx.Graph, phase: Phase) -> None:
    for node in filter(is_foreign_collective, half.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        kind = next((kind for word, kind in _KINDS.items() if word in name), name)
        size = max(_bytes(value_of(node)), _bytes([value_of(x) for x in tensor_operands(node)]))
        axis = axis_name(program, str(named_arguments(node).get("group_name")))
        cause = "the model calls it, and it runs as written"
        program.report.collectives.append(Collective(kind, phase, size, axis, source_line(node), cause))


def _bytes(value: object) -> int:
    tensors = (x for x in tree_leaves(value) if isinstance(x, torch.Tensor))
    return sum(math.prod(map(traced_size, x.shape)) * x.element_size() for x in tensors)
