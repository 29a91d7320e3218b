"""Keeps a Hugging Face KV cache split by head: the cache only ever sees this rank's heads."""

import functools
import operator
import sys
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..runtime.annotation import Annotation, Cut, text_of
from ..runtime.boundary import from_shards, to_shards
from ..runtime.mesh import axes_of
from ..torch_internals import own_parameters, real_object
from .specs import SPLITS

_HEADS = 1  # of [batch, heads, length, head size]


def caches_among(values: list[Any]) -> list[Any]:
    """Found by type, since the keyword differs between models and releases."""
    # Attention reads a cross-attention cache without calling it, so that one stays whole.
    candidates = [getattr(value, "self_attention_cache", value) for value in values if _is_cache(type(value))]
    return [cache for cache in candidates if "update" not in cache.__dict__]


@torch.compiler.assume_constant_result
def _is_cache(kind: type) -> bool:
    library = sys.modules.get("transformers.cache_utils")
    return library is not None and issubclass(kind, library.Cache)


def split_weight_of(module: nn.Module) -> DTensor | None:
    """A split weight of `module` or of a child of it, which tells the axis that splits its heads."""
    for owner in (module, *module.children()):
        for weight in own_parameters(owner).values():
            if isinstance(weight, DTensor) and any(isinstance(p, SPLITS) for p in weight.placements):
                return weight
    return None


def keep_sharded(caches: list[Any], attention: nn.Module) -> None:
    """Holds until `release`: a lasting override would be a reference cycle through all the cached data."""
    weight = split_weight_of(attention)
    if weight is not None:
        axis = max(i for i, placement in enumerate(weight.placements) if isinstance(placement, SPLITS))
        for cache in caches:
            cache.update = functools.partial(_update, cache, weight.device_mesh, axis)


def release(caches: list[Any]) -> None:
    for cache in caches:
        if "update" in cache.__dict__:
            del cache.update


def _update(
    cache: Any,
    mesh: DeviceMesh,
    axis: int,
    key_states: Any,
    value_states: Any,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    update = type(cache).update
    if key_states.ndim != 4 or key_states.shape[_HEADS] != value_states.shape[_HEADS]:
        return update(cache, key_states, value_states, layer_idx, *args, **kwargs)
    heads = operator.index(key_states.shape[_HEADS])
    text = _describe_heads(mesh, axis, heads)
    if layer_idx < len(cache.layers) and _holds_all_heads(cache.layers[layer_idx], heads):
        layer = cache.layers[layer_idx]
        layer.keys, layer.values = to_shards(layer.keys, text), to_shards(layer.values, text)
    keys, values = update(
        cache, to_shards(key_states, text), to_shards(value_states, text), layer_idx, *args, **kwargs
    )
    return from_shards(keys, text), from_shards(values, text)


def _holds_all_heads(layer: Any, heads: int) -> bool:
    """As a layer does that was allocated beforehand, or filled by another model."""
    keys = getattr(layer, "keys", None)
    return isinstance(keys, torch.Tensor) and keys.ndim == 4 and heads > 1 and keys.shape[_HEADS] == heads


@torch.compiler.assume_constant_result
def _describe_heads(mesh: DeviceMesh, axis: int, heads: int) -> str:
    # A cache reads an empty tensor as "no tokens yet", so every rank gets a head.
    cut = Cut(axis, _HEADS, never_empty=True)
    return text_of(Annotation(axes_of(real_object(mesh)), (cut,), ((_HEADS, heads),), "cache"))
