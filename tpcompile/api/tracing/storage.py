"""Decides from a trace which rows of each split weight a rank stores, and which buffers are split too."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor

from tpcompile.api.specs import simplified
from tpcompile.compat import aten
from tpcompile.compiler.sharding.dataflow import Dataflow, read_dataflow
from tpcompile.compiler.sharding.sections import Placed, find_sections
from tpcompile.runtime.annotation import AxisShard

from .guessing import trace_with_guesses
from .skipped import detach_empty_results

Shardings: TypeAlias = Mapping[Any, tuple[AxisShard, ...]]  # by parameter or buffer


class Trace(NamedTuple):
    module: fx.GraphModule
    flow: Dataflow
    weights: dict[fx.Node, nn.Parameter]
    caches: dict[fx.Node, torch.Tensor]  # the buffers that forward fills


def read_trace(model: nn.Module, module: fx.GraphModule, weights: dict[fx.Node, nn.Parameter]) -> Trace:
    graph, caches = module.graph, {}
    detach_empty_results(graph)  # such as the part of a head that RoPE leaves alone
    for node, buffer in zip(
        graph.find_nodes(op="placeholder")[len(weights) :], model.buffers(), strict=False
    ):
        for write in [x for x in node.users if x.target is aten.copy_.default and x.args[0] is node]:
            if buffer.ndim > 2 and not write.users:
                graph.erase_node(write)  # it has no rule, and would count as a gather
                caches[node] = buffer
    return Trace(module, read_dataflow(graph), weights, caches)


def as_computed(
    model: nn.Module, trace: Trace | None, shardings: Shardings, fixed: Collection[Any], axis: int, ranks: int
) -> Shardings:
    """New shardings along the mesh's `axis`, for weights that are not `fixed` and for caches."""
    dims = {
        parameter: shard.dim
        for parameter, shards in shardings.items()
        for shard in shards
        if shard.axis == axis
        and shard == next(x for x in shards if x.dim == shard.dim)
        and shard.stripes == 1
    }
    has_caches = any(buffer.ndim > 2 for buffer in model.buffers())
    if ranks == 1 or (trace is None and not has_caches and all(x in fixed for x in dims)):
        return {}
    found = _guessed(model, dims, ranks) if trace is None else _placed(trace, dims, ranks)
    changed = {}
    for tensor, (dim, sections) in found.items():
        new = simplified(AxisShard(axis, dim, sections=sections), ranks)
        if tensor not in fixed and (isinstance(tensor, nn.Parameter) or not isinstance(tensor, DTensor)):
            changed[tensor] = tuple(new if x.axis == axis else x for x in shardings.get(tensor, (new,)))
    return changed


def _placed(trace: Trace, dims: Mapping[Any, int], ranks: int) -> dict[torch.Tensor, Placed]:
    split = {node: dims[weight] for node, weight in trace.weights.items() if weight in dims}
    found, tensors = find_sections(trace.flow, split, list(trace.caches), ranks), trace.weights | trace.caches
    return {tensors[node]: placed for node, placed in found.items()}


def _guessed(model: nn.Module, dims: Mapping[Any, int], ranks: int) -> dict[torch.Tensor, Placed]:
    """Tries the layers in lists first, since one trace serves all that are equal. Then the others."""
    layers = [layer for each in model.modules() if isinstance(each, nn.ModuleList) for layer in each]
    tables = {p for each in model.modules() if isinstance(each, nn.Embedding) for p in each.parameters()}
    waiting = {x for x in dims if x.ndim > 1 and x not in tables} | {x for x in model.buffers() if x.ndim > 2}
    found: dict[torch.Tensor, Placed] = {}
    known: dict[
        Any, list[tuple[int, Placed | None]]
    ] = {}  # for each kind of module, the tensors that it reads
    for module in (*layers, *model.modules()):
        tensors = [*module.parameters(), *module.buffers()]
        if len(waiting.intersection(tensors)) < 2:
            continue
        kind = type(module), *((x.shape, dims.get(x)) for x in tensors)
        if kind not in known:
            read = _read_on_guesses(module, dims, ranks)
            known[kind] = [(i, read[x]) for i, x in enumerate(tensors) if x in read]
        waiting -= {tensors[i] for i, _ in known[kind]}
        found |= {tensors[i]: placed for i, placed in known[kind] if placed}
    return found


def _read_on_guesses(
    module: nn.Module, dims: Mapping[Any, int], ranks: int
) -> dict[torch.Tensor, Placed | None]:
    if (traced := trace_with_guesses(module)) is None:
        return {}
    trace = read_trace(module, *traced)
    inputs = zip(
        trace.module.graph.find_nodes(op="placeholder"),
        (*module.parameters(), *module.buffers()),
        strict=False,
    )
    placed = _placed(trace, dims, ranks)
    return {x: placed.get(x) for node, x in inputs if node.users}
