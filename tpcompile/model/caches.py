"""KV caches in a model's own buffers, of which each rank stores its heads.

Such a buffer is a `GlobalTensor`. While the layer around it runs, the full tensor takes its place, and is
written back at the end. In a compiled graph neither step moves anything, and the write stays in place.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import read_full, recorded_mark, write_full
from tpcompile.api.specs import placements_from_shards
from tpcompile.compat import on_real_tensors, own_buffers, skip_code
from tpcompile.compat.hooks import users_of_memory
from tpcompile.compat.ops import own_modules
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import axes_of

from .parameter.full_tensor import on_any_rank, split_as

Slot: TypeAlias = tuple[dict[str, Any], str]  # a module's table of buffers, and a name in it


def slot_at(module: Any, path: str) -> Slot:
    """An empty table if the path leads nowhere. Dynamo traces this."""
    *parents, name = path.split(".")
    for parent in parents:
        if (module := own_modules(module).get(parent)) is None:
            return {}, name
    return own_buffers(module), name


def split_buffers(
    model: nn.Module, mesh: DeviceMesh, shards: Mapping[str, AxisShard], together: bool = True
) -> None:
    """Splits the buffers of these names, but none that anything else refers to: it would miss later writes.

    If the ranks call this `together`, they agree on which those are.
    """
    slots = [slot_at(model, name) for name in shards]
    held = _are_held_elsewhere(slots)
    with on_real_tensors():
        held = on_any_rank(held, mesh) if together and slots else held
    for (table, name), shard, is_held in zip(slots, shards.values(), held, strict=True):
        if not is_held:
            old, own = table[name], mesh
            if mesh.ndim > 1 and mesh.mesh_dim_names:  # replicas along other axes may hold different requests
                own, shard = mesh[mesh.mesh_dim_names[shard.axis]], shard._replace(axis=0)
            with torch.inference_mode(False):
                table[name] = split_as(old.detach(), own, placements_from_shards([shard], axes_of(own)))
            table[name].__dict__.update(vars(old))


def _are_held_elsewhere(slots: list[Slot]) -> list[bool]:
    """Each buffer makes way for an alias. One that is still alive after that is put back."""

    def is_free(x: torch.Tensor) -> bool:
        is_plain = type(x) is torch.Tensor and not x.is_meta and not x.requires_grad
        return is_plain and recorded_mark(x) is None and users_of_memory(x) == 1

    olds = {i: weakref.ref(table[name]) for i, (table, name) in enumerate(slots) if is_free(table[name])}
    for table, name in map(slots.__getitem__, olds):
        attributes = vars(table[name]).copy()
        table[name] = table[name].data
        table[name].__dict__.update(attributes)
    if any(old() is not None for old in olds.values()):
        gc.collect()
    for i, old in olds.items():
        if old() is not None:
            slots[i][0][slots[i][1]] = old()
    return [i not in olds or olds[i]() is not None for i in range(len(slots))]


def layers_around_caches(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """For each split buffer, the innermost module with weights and a forward, and the path from there."""
    for name, buffer in model.named_buffers(remove_duplicate=False):
        parts = name.split(".") if isinstance(buffer, DTensor) else []
        for depth in reversed(range(len(parts))):
            layer = model.get_submodule(".".join(parts[:depth]))
            if type(layer).forward is not nn.Module.forward and any(x.ndim > 1 for x in layer.parameters()):
                yield layer, ".".join(parts[depth:])
                break


def with_full_caches(inner: Callable[..., Any], paths: tuple[str, ...]) -> Callable[..., Any]:
    """Wraps a forward. As Python, which is also where `inner` has a graph break, it really gathers."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling()
        taken = (_take_out if is_traced else _take_out_eagerly)(self, paths)
        try:
            return inner(self, *args, **kwargs)
        finally:
            (_put_back if is_traced else _put_back_eagerly)(taken)

    skip_code(forward.__code__)
    return forward


def _take_out(module: nn.Module, paths: tuple[str, ...]) -> list[Any]:
    taken = []
    for path in paths:
        table, name = slot_at(module, path)
        if isinstance(cache := table.get(name), DTensor):
            table[name] = full = read_full(cache, "cache")
            taken.append((table, name, cache, full))
    return taken


def _put_back(taken: list[Any]) -> None:
    for table, name, cache, full in taken:
        write_full(cache, full, "cache")
        # Forward may have assigned another tensor. And only the full one has a history for backward.
        if table.get(name) is full and not full.requires_grad:
            table[name] = cache


@torch.compiler.disable
def _take_out_eagerly(module: nn.Module, paths: tuple[str, ...]) -> list[Any]:
    if taken := _take_out(module, paths):
        warnings.warn(
            f"A {type(module).__name__} with a split KV cache is not compiled as one graph, so each call "
            "gathers its cache. Compile it with fullgraph=True, which also names any graph break.",
            stacklevel=1,
        )
    return taken


_put_back_eagerly = torch.compiler.disable(_put_back)
