"""Keeps a Hugging Face KV cache split by head while split attention modules fill it.

A cache may be made inside compiled code, where Dynamo cannot change an object's class. So an attention module
puts a `SplitLayer` in its layer's place in the cache's list.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.specs import SPLITS
from tpcompile.compat import own_parameters

from .kv_layers import SplitLayer, split_layer


def _cache_class() -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)


def _split_weight_of(module: nn.Module) -> DTensor | None:
    """A split weight of `module` or of a child of it, which tells the axis that splits its heads."""
    for owner in (module, *module.children()):
        for weight in own_parameters(owner).values():
            if isinstance(weight, DTensor) and any(isinstance(p, SPLITS) for p in weight.placements):
                return weight
    return None


def may_use_a_cache(module: nn.Module) -> bool:
    if _cache_class() is None or _split_weight_of(module) is None:
        return False
    return len(inspect.signature(module.forward).parameters) > 1


def with_split_cache(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
        cache, index = _cache_among((*args, *kwargs.values())), getattr(attention, "layer_idx", None)
        if cache is None or not isinstance(index, int):
            return forward(attention, *args, **kwargs)
        layers, count = cache.layers, len(cache.layers)
        while cache.layer_class_to_replicate is not None and len(layers) <= index:  # as `update` is about to
            layers.append(cache.layer_class_to_replicate())
        layer = split_layer(layers[index]) if index < len(layers) else None
        if layer is not None and not isinstance(layers[index], SplitLayer):
            layers[index] = layer
        try:
            if layer is None:
                return forward(attention, *args, **kwargs)
            weight = _split_weight_of(attention)
            return layer.split_during(weight, lambda: forward(attention, *args, **kwargs))
        finally:
            while len(layers) > count and not getattr(layers[-1], "is_initialized", True):
                layers.pop()  # the module had no use for it

    return run


def _cache_among(values: tuple[Any, ...]) -> Any:
    """Caches are found by type, since their keyword differs between models and releases."""
    for value in values:
        if _is_cache(type(value)):
            # Attention reads a cross-attention cache's tensors directly, so that one is not split.
            cache = getattr(value, "self_attention_cache", value)
            return cache if _has_stock_update(type(cache)) else None
    return None


@torch.compiler.assume_constant_result
def _is_cache(kind: type) -> bool:
    return (base := _cache_class()) is not None and issubclass(kind, base)


@torch.compiler.assume_constant_result
def _has_stock_update(kind: Any) -> bool:
    """A subclass's `update` may write to what the layer returns. From a split layer, that is only a copy."""
    return kind.update is _cache_class().update
