"""Inside forward a split weight reads as a whole copy. A write to the copy would be lost, so it raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..errors import ShardingError
from ..runtime.annotation import annotation_of
from ..runtime.boundary import FROM_SHARDS
from ..source import source_line
from ..torch_internals import tree_leaves, tree_map_only, without_subclass_overrides, write_count

_REBINDING = ("__set__", "set_", "shallow_copy_data_")  # `weight.data = x`, eager and traced


def _lost_write(place: str) -> ShardingError:
    return ShardingError(
        f"forward writes to a split weight{place}, and the write would not reach its shards. "
        "Update the weight outside forward, or give it the style 'replicate'."
    )


class GatheredWeight(torch.Tensor):
    """The copy that uncompiled code sees, and its views."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_overrides():
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs)
            return _run_read_only(func, args, kwargs)


def _run_read_only(func: Any, args: Any, kwargs: Any) -> Any:
    copies = [x for x in tree_leaves((args, kwargs)) if isinstance(x, GatheredWeight)]
    before = [write_count(x) for x in copies]
    result = func(*args, **kwargs)
    rebinds = getattr(func, "__name__", "") in _REBINDING and isinstance(args[0], GatheredWeight)
    if rebinds or before != [write_count(x) for x in copies]:
        raise _lost_write("")
    may_hold_views = isinstance(result, torch.Tensor) or type(result) in (tuple, list)
    if not may_hold_views or func in torch.overrides.get_default_nowrap_functions():
        return result
    storages = {_storage(x) for x in copies}
    return tree_map_only(torch.Tensor, lambda x: read_only(x) if _storage(x) in storages else x, result)


def read_only(x: torch.Tensor) -> torch.Tensor:
    if x.is_inference():
        with torch.inference_mode(False):  # inference tensors do not count their writes
            x = x.clone()
    return x if isinstance(x, GatheredWeight) else x.as_subclass(GatheredWeight)


def _storage(x: Any) -> StorageWeakRef | None:
    dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
    with without_subclass_overrides():
        return StorageWeakRef(x.untyped_storage()) if dense else None


def refuse_traced_writes(module: fx.GraphModule, inputs: list[Any]) -> list[int]:
    """Checks Dynamo's graph, and returns the numbers of the outputs that are copies of weights."""
    placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    copies = {_storage(_example(node)) for node, x in placeholders if isinstance(x, GatheredWeight)}
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if node.target is FROM_SHARDS and annotation_of(node.args[1]).role == "weight":
            copies.add(_storage(_example(node)))
        name = getattr(node.target, "__name__", node.target)
        rebound = node.args[0] if name in _REBINDING else None
        written = _storage(_example(node)) in copies and write_count(_example(node))
        if written or (isinstance(rebound, fx.Node) and rebound.target is FROM_SHARDS):
            raise _lost_write(f" (read at {source_line(node)})")
    outputs = module.graph.output_node().args[0]
    return [i for i, node in enumerate(outputs) if _storage(_example(node)) in copies]


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def guard_copies(run: Callable[..., Any], inputs: list[Any], copies: list[int]) -> Callable[..., Any]:
    """Copies that cross a graph break are plain tensors inside graphs, and read-only between them."""

    def guarded(*args: Any) -> list[Any]:
        plain = [x.as_subclass(torch.Tensor) if isinstance(x, GatheredWeight) else x for x in args]
        return [read_only(x) if i in copies else x for i, x in enumerate(run(*plain))]

    return guarded if copies or any(isinstance(x, GatheredWeight) for x in inputs) else run
