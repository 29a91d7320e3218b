"""A layer of a KV cache that holds this rank's heads, and behaves as if it held them all."""

import copy
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import read_full
from tpcompile.api.roles import NO_ROLES
from tpcompile.api.specs import SPLITS
from tpcompile.compat import real_object
from tpcompile.compat.cuda_graphs import mark_static_address
from tpcompile.errors import ShardingError
from tpcompile.model.containers import mapped
from tpcompile.model.parameter import GlobalTensor
from tpcompile.runtime.annotation import Annotation, AxisShard, annotation_of, refusal, text_of
from tpcompile.runtime.boundary import MARK, from_shards, to_shards
from tpcompile.runtime.mesh import axes_of

from .kv_heads import HEADS, OwnHeads, gather, read, to_hold

_TENSORS = ("keys", "values")
# These layers and methods treat each head apart. Others may not: a quantized layer has one scale for all.
_BY_HEAD = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
_METHODS = (
    *("get_seq_length", "get_mask_sizes", "reset", "crop", "reorder_cache"),
    *("batch_repeat_interleave", "batch_select_indices", "offload", "prefetch"),
)

_classes = types.SimpleNamespace()  # unlike a dict's items, Dynamo sees attributes added while it traces


def _tensor(name: str) -> property:
    def get(self: "SplitLayer") -> Any:
        if torch.compiler.is_compiling():  # nothing can watch a traced copy for writes
            _hold(self.inner, name, None)
        held = getattr(self.inner, name)
        return read(held) if isinstance(held, OwnHeads) else held

    return property(get)


class SplitLayer:
    """Wraps `inner`, transformers' own layer, whose keys and values are each an `OwnHeads` or a full tensor.

    A full tensor, such as one that the user assigned, is split when a split attention module next updates it.
    """

    inner: Any
    split_like: DTensor | None  # a weight of the attention module that is running
    keys, values = _tensor("keys"), _tensor("values")

    def __init__(self, *args: Any, inner: Any = None, **kwargs: Any) -> None:
        """Without `inner`, as in `type(layer)()`, it takes the arguments of transformers' class."""
        self.inner = self.__class__(*args, **kwargs) if inner is None else inner
        self.split_like = None

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("inner", "split_like"):
            object.__setattr__(self, name, value)
        elif isinstance(value, GlobalTensor) and not torch.compiler.is_compiling():
            setattr(self.inner, name, to_hold(value, getattr(self.inner, name, None)))
        else:
            setattr(self.inner, name, value)

    def split_during(self, weight: DTensor | None, call: Callable[[], Any]) -> Any:
        outer, self.split_like = self.split_like, weight
        try:
            return call()
        finally:
            self.split_like = outer

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        inner, weight, text = self.inner, self.split_like, None
        if isinstance(key_states, DTensor) or isinstance(value_states, DTensor):  # in an update by hand
            key_states, value_states = mapped((key_states, value_states), DTensor, read_full, "value")
        if (
            weight is not None
            and key_states.ndim == 4
            and key_states.shape[HEADS] == value_states.shape[HEADS]
        ):
            heads = operator.index(key_states.shape[HEADS])
            text = _describe_heads(weight.device_mesh, weight.placements, heads)
        for name in _TENSORS:
            _hold(inner, name, text)
        if text is None:
            return inner.update(key_states, value_states, *args, **kwargs)
        is_new = not inner.is_initialized
        new = to_shards(key_states, text), to_shards(value_states, text)
        keys, values = _on_shards(inner, lambda: inner.update(*new, *args, **kwargs), text)
        if is_new and inner.is_compileable:
            inner.num_heads = heads
        return from_shards(keys, text), from_shards(values, text)

    def __copy__(self) -> "SplitLayer":
        return type(self)(inner=self._inner_with(copy.copy))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SplitLayer":
        return type(self)(inner=copy.deepcopy(self.inner, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._inner_with(gather).__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pickle takes a reduction to another class only from an object that claims to be of it."""
        return type(self).__bases__[-1]

    def _inner_with(self, convert: Callable[[OwnHeads], Any]) -> Any:
        duplicate = copy.copy(self.inner)
        for name in _TENSORS:
            if isinstance(held := getattr(duplicate, name), OwnHeads):
                setattr(duplicate, name, convert(held))
        return duplicate


def split_layer(layer: Any) -> SplitLayer | None:
    """None for a kind of layer that cannot be split by head."""
    if isinstance(layer, SplitLayer):
        return layer
    name = _name_of_split_class(type(layer))
    return getattr(_classes, name)(inner=layer) if name else None


@torch.compiler.assume_constant_result
def _name_of_split_class(kind: Any) -> str:
    home = sys.modules["transformers.cache_utils"]
    updates = [getattr(home, name).update for name in _BY_HEAD]
    if kind.__module__ != home.__name__ or getattr(kind, "update", None) not in updates:
        return ""
    if not hasattr(_classes, kind.__name__):
        members: dict[str, Any] = {name: _local(name) for name in _METHODS if hasattr(kind, name)}
        members["_layer_type"] = None  # or transformers would register it for every model's caches
        setattr(_classes, kind.__name__, type(kind.__name__, (SplitLayer, kind), members))
    return kind.__name__


def _local(name: str) -> Callable[..., Any]:
    def method(self: SplitLayer, *args: Any, **kwargs: Any) -> Any:
        inner = self.inner
        return _on_shards(inner, lambda: getattr(inner, name)(*args, **kwargs))

    return method


def _on_shards(inner: Any, call: Callable[[], Any], text: str | None = None) -> Any:
    """Lets the layer's own code see its shards. `text` describes those that it makes anew."""
    before = [getattr(inner, name) for name in _TENSORS]
    for name, held in zip(_TENSORS, before, strict=True):
        if isinstance(held, OwnHeads):
            setattr(inner, name, held.shard)
    try:
        return call()
    finally:
        for name, held in zip(_TENSORS, before, strict=True):
            if not _has_heads(shard := getattr(inner, name)):
                continue
            if isinstance(held, OwnHeads):
                held.shard = shard
                setattr(inner, name, held)
            elif text is not None:
                setattr(inner, name, OwnHeads(shard, text))


def _hold(inner: Any, name: str, text: str | None) -> None:
    """Has the layer hold one of its tensors split as `text` says, or as a full tensor if that is None."""
    held = getattr(inner, name)
    if isinstance(held, OwnHeads):
        if held.text == text:
            return
        if text is not None and torch.compiler.is_compiling() and (reason := _cannot_move(held.text, text)):
            MARK(held.shard, reason, False)
        held.is_replaced = inner.is_compileable
        held = from_shards(held.shard, held.text) if torch.compiler.is_compiling() else gather(held)
    elif isinstance(held, DTensor):  # read from another cache
        held = read_full(held, "value")
    elif text is None or not _has_heads(held):
        return
    tensor = held if text is None else to_shards(held, text)
    if inner.is_compileable and not torch.compiler.is_compiling():
        mark_static_address(tensor)  # or no CUDA graph could write to it
    setattr(inner, name, tensor if text is None else OwnHeads(tensor, text))


@torch.compiler.assume_constant_result
def _cannot_move(old: str, new: str) -> str:
    """A refusal, if the cache and the model are split over different ranks. A graph has only one mesh."""
    before, after = (x.mesh[x.shards[0].axis].ranks for x in map(annotation_of, (old, new)))
    error = ShardingError(
        f"This KV cache is split over ranks {before}, and the model over ranks {after}. Gather the "
        "cache first, on all ranks: cache = pickle.loads(pickle.dumps(cache))."
    )
    return "" if before == after else refusal(error)


def _has_heads(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim == 4


@torch.compiler.assume_constant_result
def _describe_heads(mesh: DeviceMesh, placements: Any, heads: int) -> str:
    axes = axes_of(real_object(mesh))
    splitting = [axis.name for axis, x in zip(axes, placements, strict=True) if isinstance(x, SPLITS)]
    axis = [axis.name for axis in axes].index(NO_ROLES.tensor_axis(splitting) or "")
    # A cache reads an empty tensor as "no tokens yet", so every rank gets a head.
    shard = AxisShard(axis, HEADS, never_empty=True)
    return text_of(Annotation(axes, (shard,), ((HEADS, heads),), "cache"))
