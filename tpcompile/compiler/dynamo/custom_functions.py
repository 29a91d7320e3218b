"""Repairs the body that torch 2.11 traces for an `autograd.Function` that writes its result in place.

The body also returns the result of the write, which is the same tensor. Autograd gives the gradient to that
output, which backward ignores, and so the function's inputs would get zeros.
"""

import operator
from typing import Any

from torch import Tensor, fx

from tpcompile.compiler.ir.dynamo_graph import example_of, parts_of

from .compilation import Compilation


def separate_function_outputs(compilation: Compilation) -> None:
    for part in parts_of(compilation.module):
        for node in part.graph.nodes:
            if getattr(node.target, "__name__", "") == "autograd_function_apply":
                _separate(operator.attrgetter(node.args[0].target)(part))


def _separate(forward: fx.GraphModule) -> None:
    output: Any = forward.graph.output_node()
    (results, *others), firsts = output.args[0], dict[int, fx.Node]()
    if not isinstance(results, tuple | list):
        return
    separate = list(results)
    for i, node in enumerate(results):
        if isinstance(example_of(node), Tensor) and firsts.setdefault(id(example_of(node)), node) is not node:
            with forward.graph.inserting_before(output):
                separate[i] = forward.graph.call_method("clone", (node,))
    if separate != list(results):
        output.args = ((tuple(separate), *others),)
        forward.recompile()
