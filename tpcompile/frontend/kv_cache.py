"""Keeps a Hugging Face KV cache split by head: the cache only ever sees this rank's heads.

A cache may be made inside compiled code, where Dynamo can neither change its class nor undo an override
of its method. So `Cache.update` is wrapped once, and acts only while a split attention module has the cache.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..runtime.annotation import Annotation, Cut, text_of
from ..runtime.boundary import from_shards, to_shards
from ..runtime.mesh import axes_of
from ..torch_internals import own_parameters, real_object
from ..torch_internals.cuda_graphs import mark_static_address
from .specs import SPLITS

_HEADS = 1  # of [batch, heads, length, head size]
_SPLIT_LIKE = "_tpcompile_split_like"


def cache_class() -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)


def prepare_caches() -> None:
    if (base := cache_class()) and not hasattr(base, _SPLIT_LIKE):
        setattr(base, _SPLIT_LIKE, None)
        base.update = _splitting(base.update)


def split_weight_of(module: nn.Module) -> DTensor | None:
    """A split weight of `module` or of a child of it, which tells the axis that splits its heads."""
    for owner in (module, *module.children()):
        for weight in own_parameters(owner).values():
            if isinstance(weight, DTensor) and any(isinstance(p, SPLITS) for p in weight.placements):
                return weight
    return None


def call_with_split_caches(forward: Callable[..., Any], attention: nn.Module, args: Any, kwargs: Any) -> Any:
    """Caches are found by type, since their keyword differs between models and releases."""
    found = [value for value in (*args, *kwargs.values()) if _is_cache(type(value))]
    if not found:
        return forward(attention, *args, **kwargs)
    # Attention reads a cross-attention cache without calling it, so that one stays whole.
    cache = getattr(found[0], "self_attention_cache", found[0])
    outer = getattr(cache, _SPLIT_LIKE)
    setattr(cache, _SPLIT_LIKE, split_weight_of(attention))
    try:
        return forward(attention, *args, **kwargs)
    finally:
        setattr(cache, _SPLIT_LIKE, outer)


@torch.compiler.assume_constant_result
def _is_cache(kind: type) -> bool:
    return hasattr(kind, _SPLIT_LIKE)


def _splitting(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def splitting(
        self: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        weight = getattr(self, _SPLIT_LIKE)
        if weight is None or key_states.ndim != 4 or key_states.shape[_HEADS] != value_states.shape[_HEADS]:
            return update(self, key_states, value_states, layer_idx, *args, **kwargs)
        heads = operator.index(key_states.shape[_HEADS])
        text = _describe_heads(weight.device_mesh, weight.placements, heads)
        if layer_idx < len(self.layers) and _holds_all_heads(layer := self.layers[layer_idx], heads):
            layer.keys, layer.values = to_shards(layer.keys, text), to_shards(layer.values, text)
            if not torch.compiler.is_compiling():  # or no CUDA graph could write to them
                mark_static_address(layer.keys)
                mark_static_address(layer.values)
        new = to_shards(key_states, text), to_shards(value_states, text)
        keys, values = update(self, *new, layer_idx, *args, **kwargs)
        return from_shards(keys, text), from_shards(values, text)

    return splitting


def _holds_all_heads(layer: Any, heads: int) -> bool:
    """As a layer does that was allocated beforehand, or filled by another model."""
    keys = getattr(layer, "keys", None)
    return isinstance(keys, torch.Tensor) and keys.ndim == 4 and heads > 1 and keys.shape[_HEADS] == heads


@torch.compiler.assume_constant_result
def _describe_heads(mesh: DeviceMesh, placements: Any, heads: int) -> str:
    axis = max(i for i, placement in enumerate(placements) if isinstance(placement, SPLITS))
    # A cache reads an empty tensor as "no tokens yet", so every rank gets a head.
    cut = Cut(axis, _HEADS, never_empty=True)
    return text_of(Annotation(axes_of(real_object(mesh)), (cut,), ((_HEADS, heads),), "cache"))
