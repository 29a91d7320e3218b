"""Marks that reach Dynamo's graph in another form than our own op."""

from typing import Any

import torch

from tpcompile.api.marks import MARK_ATTRIBUTE
from tpcompile.compat.guards import guard_attribute
from tpcompile.integrations.xla import lower_xla_marks
from tpcompile.runtime.boundary import MARK
from tpcompile.runtime.mesh import open_groups

from .compilation import Compilation, Run


def apply_recorded_marks(compilation: Compilation) -> None:
    """Turns marks made outside compiled code into marks at the top of the graph."""
    graph = compilation.module.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node, value in zip(graph.find_nodes(op="placeholder"), compilation.inputs, strict=True):
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            text = getattr(value, MARK_ATTRIBUTE, None)
            guard_attribute(node, MARK_ATTRIBUTE, text)
            if text is not None:
                with graph.inserting_before(first):
                    graph.call_function(MARK, (node, text))
    compilation.module.recompile()


def apply_xla_marks(compilation: Compilation) -> None:
    compilation.call.new_axes = lower_xla_marks(compilation.module)


def make_process_groups(compilation: Compilation, run: Run) -> Run:
    """An XLA-style mark names ranks and no mesh. Its groups are made in the graph's first call."""
    axes = list(compilation.call.new_axes)

    def opening(*args: Any) -> Any:
        if axes:
            open_groups(axes)
            axes.clear()
        return run(*args)

    return opening if axes else run
