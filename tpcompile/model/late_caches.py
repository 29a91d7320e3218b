"""Splits a KV cache that a layer is given after `parallelize`, as in `attention.cache = KVCache(...)`.

No trace has seen it, so its heads are recognised by their size. A wrong guess would only cost communication.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from tpcompile.api.specs import simplified
from tpcompile.layout.sections import Section
from tpcompile.runtime.annotation import AxisShard

from .caches import split_buffers
from .distribute import note_cache, roles_of
from .modules import adaptation_of
from .parameter.full_tensor import annotation_like, widest_mesh


@functools.cache
def watch_for_caches() -> None:
    register_module_module_registration_hook(_before_adding)


def _before_adding(layer: nn.Module, name: str, new: nn.Module | None) -> None:
    adaptation = adaptation_of(layer)
    if new is None or not (adaptation and adaptation.has_weights) or torch.compiler.is_compiling():
        return
    paths = [path for path, buffer in new.named_buffers() if buffer.ndim == 4]
    if not paths or any(True for _ in new.parameters()):
        return
    mesh, roles = widest_mesh(layer.parameters()), roles_of(layer)
    if mesh is None or roles is None or mesh.ndim > _planned_ndim(layer):
        return
    names = list(mesh.mesh_dim_names or map(str, range(mesh.ndim)))
    if (tensor_axis := roles.tensor_axis(names)) is None or mesh.size(axis := names.index(tensor_axis)) == 1:
        return
    widths = set(_split_widths(layer, axis))
    shards = {path: _by_head(new.get_buffer(path).shape, widths, axis, mesh.size(axis)) for path in paths}
    split_buffers(new, mesh, {path: shard for path, shard in shards.items() if shard}, together=False)
    for path in paths:
        if isinstance(new.get_buffer(path), DTensor):
            note_cache(layer, f"{name}.{path}")


def _planned_ndim(layer: nn.Module) -> int:
    """Of the mesh that `parallelize` was given. FSDP2 adds axes to it."""
    return max(each.mesh_ndim for each in map(adaptation_of, layer.modules()) if each)


def _split_widths(layer: nn.Module, axis: int) -> Iterator[int]:
    """The lengths of the dimensions that the axis splits, or of their sections."""
    for weight in layer.parameters():
        for shard in annotation_like(weight).shards if isinstance(weight, DTensor) else ():
            if shard.axis == axis:
                yield from [units * size for units, size in shard.sections] or [weight.shape[shard.dim]]


def _by_head(shape: torch.Size, widths: set[int], axis: int, ranks: int) -> AxisShard | None:
    """The heads come before or after the length. Together they are as wide as the keys' projection is."""
    widths = widths | {(fused - queries) // 2 for fused, queries in itertools.permutations(widths, 2)}
    for dim in sorted((1, 2), key=shape.__getitem__):
        if shape[dim] * shape[3] in widths:
            shard = AxisShard(axis, dim, sections=(Section(shape[dim], 1),))
            return simplified(shard, ranks) if 2 * shape[dim] > ranks else None
    return None
