"""Which ops the passes see: Inductor's, plus a few that fusions look for and that are taken apart after."""

import functools
from typing import Any

import torch
from torch import fx

from ..torch_internals import aten, select_decomp_table
from .program import Program, provenance, value_of
from .recorder import Recorder, laid_out_like

_KEPT_FOR_FUSION = (aten.silu.default, aten.silu_backward.default)


def tracing_decompositions() -> dict[Any, Any]:
    return {op: steps for op, steps in select_decomp_table().items() if op not in _KEPT_FOR_FUSION}


def decompose_unfused(program: Program) -> None:
    graph = program.graph
    recorder = Recorder(graph, program.fake_mode, select_decomp_table())
    for node in (node for op in _KEPT_FOR_FUSION for node in graph.find_nodes(op="call_function", target=op)):
        with graph.inserting_before(node):
            node.replace_all_uses_with(
                recorder.call(functools.partial(_rerun, node), *node.args, meta=provenance(node))
            )
        graph.erase_node(node)


def _rerun(node: fx.Node, *args: torch.Tensor) -> torch.Tensor:
    return laid_out_like(node.target(*args), value_of(node))  # type: ignore[operator]
