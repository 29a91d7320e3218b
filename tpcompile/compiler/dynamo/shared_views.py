"""Lets a graph with DTensors return several views of one tensor, as `list(x)` before a graph break does.

AOTAutograd refuses that. So the graph returns the tensor itself, and the views are taken again outside.
"""

from collections import defaultdict
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from tpcompile.compat import memory_of
from tpcompile.compat.ops import base_of

from ..ir.dynamo_graph import example_of, outputs_of
from .compilation import Compilation, OutputViews, Run


def return_bases(compilation: Compilation) -> None:
    module = compilation.module
    if not (groups := _views_to_take_outside(module)):
        return
    graph, outputs = module.graph, outputs_of(module)
    compilation.call.output_count = count = len(outputs)

    def returned(node: fx.Node) -> int:
        outputs.append(node)
        return len(outputs) - 1

    def geometry_of(node: fx.Node, ndim: int) -> list[int]:
        numbers = graph.call_function(_geometry, (node,))
        return [returned(graph.call_function(getitem, (numbers, i))) for i in range(2 * ndim + 1)]

    with graph.inserting_before(graph.output_node()):
        for places in groups:
            base = graph.call_function(base_of, (outputs[places[0]],))
            source = returned(base), geometry_of(base, base_of(example_of(outputs[places[0]])).ndim)
            views = {i: geometry_of(outputs[i], example_of(outputs[i]).ndim) for i in places}
            compilation.call.output_views.append(OutputViews(*source, views))
            outputs[:count] = [None if i in places else x for i, x in enumerate(outputs[:count])]
    graph.output_node().args = (tuple(outputs),)
    module.recompile()


def take_views(compilation: Compilation, run: Run) -> Run:
    groups, count = compilation.call.output_views, compilation.call.output_count

    def taking_views(*args: Any) -> list[Any]:
        results = list(run(*args))
        for position, traced, views in groups:
            base = _laid_out(results[position], [results[i] for i in traced])
            for i, numbers in views.items():
                results[i] = _view(base, [results[j] for j in numbers])
        return results[:count]

    return taking_views if groups else run


def _views_to_take_outside(module: fx.GraphModule) -> list[list[int]]:
    inputs = [example_of(node) for node in module.graph.find_nodes(op="placeholder")]
    values = list(map(example_of, outputs_of(module)))
    if not any(isinstance(x, DTensor) for x in (*inputs, *values)):
        return []
    places = defaultdict(list)
    for i, x in enumerate(values):
        if _is_plain(x) and x.grad_fn is not None and x.dtype == base_of(x).dtype and not x.is_complex():
            places[id(base_of(x))].append(i)
    given = {memory_of(x) for x in inputs if _is_plain(x)}
    return [each for each in places.values() if len(each) > 1 and memory_of(values[each[0]]) not in given]


def _is_plain(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not isinstance(x, DTensor) and x.layout == torch.strided


def _geometry(x: torch.Tensor) -> tuple[Any, ...]:
    return (*x.shape, *x.stride(), x.storage_offset() - base_of(x).storage_offset())


def _laid_out(base: torch.Tensor, geometry: list[int]) -> torch.Tensor:
    """Compiled code may give a tensor other strides than it was traced with."""
    strides = tuple(geometry[base.ndim : -1])
    return base if base.stride() == strides else base.new_empty_strided(base.shape, strides).copy_(base)


def _view(base: torch.Tensor, geometry: list[int]) -> torch.Tensor:
    ndim = len(geometry) // 2
    return base.as_strided(geometry[:ndim], geometry[ndim:-1], base.storage_offset() + geometry[-1])
