"""Inside forward a parameter reads as a plain tensor. A write that would not reach the parameter raises."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tpcompile.compat import (
    memory_of,
    skip_code,
    tree_leaves,
    tree_map_only,
    without_subclass_overrides,
    write_count,
)
from tpcompile.compiler.ir.dynamo_graph import all_nodes, example_of, outputs_of
from tpcompile.compiler.ir.source import source_line
from tpcompile.errors import ShardingError
from tpcompile.runtime.annotation import annotation_of
from tpcompile.runtime.boundary import FROM_SHARDS, MARK

_REBINDING = ("__set__", "set_", "shallow_copy_data_")  # `weight.data = x`, eager and traced


class ReplicatedWeight(torch.Tensor):
    """A view of a replicated parameter, as uncompiled code sees it. Writes in place reach the parameter."""

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.as_subclass(torch.Tensor), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_overrides():
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs)
            return _run_watched(func, args, kwargs)

    # Dynamo has no guard that tells the getters of `.T` and `.real` apart, and would reuse one's graph.
    skip_code(__torch_function__.__func__.__code__)  # type: ignore[attr-defined]


class GatheredWeight(ReplicatedWeight):
    """A gathered copy of a split parameter, or a view of one."""


def _lost_write(kind: type, place: str = "") -> ShardingError:
    if kind is GatheredWeight:
        return ShardingError(
            f"forward writes to a split weight{place}, and the write would not reach its shards. "
            "Update the weight outside forward, or give it the style 'replicate' and write in place."
        )
    return ShardingError(
        f"forward writes to a weight's .data attribute{place}, which would not reach the parameter. "
        "Write in place, as with weight.data.copy_(value)."
    )


def watched(x: torch.Tensor, kind: type[ReplicatedWeight]) -> torch.Tensor:
    if kind is GatheredWeight and x.is_inference():
        with torch.inference_mode(False):  # inference tensors do not count their writes
            x = x.clone()
    return x if isinstance(x, kind) else x.as_subclass(kind)


@torch.compiler.disable
def _run_watched(func: Any, args: Any, kwargs: Any) -> Any:
    if getattr(func, "__name__", "") in _REBINDING and isinstance(args[0], ReplicatedWeight):
        raise _lost_write(type(args[0]))
    copies = [x for x in tree_leaves((args, kwargs)) if isinstance(x, GatheredWeight)]
    before = [write_count(x) for x in copies]
    result = func(*args, **kwargs)
    if before != [write_count(x) for x in copies]:
        raise _lost_write(GatheredWeight)
    may_hold_views = isinstance(result, torch.Tensor) or type(result) in (tuple, list)
    if not copies or not may_hold_views or func in torch.overrides.get_default_nowrap_functions():
        return result
    storages = {memory_of(x) for x in copies}
    return tree_map_only(
        torch.Tensor, lambda x: watched(x, GatheredWeight) if memory_of(x) in storages else x, result
    )


def refuse_traced_writes(module: fx.GraphModule, inputs: list[Any]) -> dict[int, type[ReplicatedWeight]]:
    """Checks Dynamo's graph, and returns the outputs that are weights, by number."""
    placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    weights = {node: type(x) for node, x in placeholders if isinstance(x, ReplicatedWeight)}
    nodes = all_nodes(module)
    for node in nodes:
        if node.target is FROM_SHARDS and _is_of_a_weight(node):
            weights[node] = GatheredWeight
        elif node.target is MARK and node.args[2:] == (False,) and _is_of_a_weight(node):
            weights[node.args[0]] = ReplicatedWeight
    copies = {memory_of(example_of(node)) for node, kind in weights.items() if kind is GatheredWeight}
    for node in nodes:
        if getattr(node.target, "__name__", node.target) in _REBINDING and node.args[0] in weights:
            raise _lost_write(weights[node.args[0]], f" at {source_line(node)}")
        if memory_of(example_of(node)) in copies and write_count(example_of(node)):
            raise _lost_write(GatheredWeight, f" that it reads at {source_line(node)}")
    outputs = enumerate(outputs_of(module))
    kinds = {
        i: GatheredWeight if memory_of(example_of(node)) in copies else weights.get(node)
        for i, node in outputs
    }
    return {i: kind for i, kind in kinds.items() if kind is not None}


def watch_weights(
    run: Callable[..., Any], inputs: list[Any], outputs: dict[int, type[ReplicatedWeight]]
) -> Callable[..., Any]:
    """Weights that cross a graph break are plain tensors inside graphs, and watched between them."""

    def watching(*args: Any) -> list[Any]:
        plain = [x.as_subclass(torch.Tensor) if isinstance(x, ReplicatedWeight) else x for x in args]
        return [watched(x, outputs[i]) if i in outputs else x for i, x in enumerate(run(*plain))]

    return watching if outputs or any(isinstance(x, ReplicatedWeight) for x in inputs) else run


def _is_of_a_weight(node: fx.Node) -> bool:
    return annotation_of(str(node.args[1])).kind == "weight"
