"""A split KV cache's keys or values: the heads that this rank holds, and the whole that the user reads."""

import contextlib
import copy
from typing import Any, NoReturn

import torch

from ..errors import ShardingError
from ..runtime.boundary import from_shards, to_shards
from ..torch_internals import (
    memory_of,
    skip_code,
    tree_leaves,
    tree_map_only,
    without_subclass_overrides,
    write_count,
)
from .gathered import ReplicatedWeight

# They change the tensor itself and not its values, so the shard would never learn of them.
_REBINDING = ("__set__", "set_", "requires_grad_", "detach_", "retain_grad", "register_hook")
# They neither write nor return a view, and are what a cache layer that was given a copy does with it.
_TRACEABLE = ("__get__", "size", "dim", "numel", "cat", "clone", "to_shards", "to_shards.default")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError(
        "This layer was taken from its KV cache before a split model used the cache, and has only this "
        "rank's heads. Take it from cache.layers again."
    )


class OwnHeads:
    """Takes a tensor's place in transformers' layer. It is no tensor, so it cannot pass for the whole."""

    edits = 0  # inference tensors do not count their writes
    is_replaced = False  # by the same heads, split another way or whole

    def __init__(self, shard: torch.Tensor, text: str) -> None:
        self.shard, self.text = shard, text

    def __copy__(self) -> "OwnHeads":
        return OwnHeads(self.shard, self.text)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OwnHeads":
        return OwnHeads(copy.deepcopy(self.shard, memo), self.text)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(torch.Tensor, name):
            _refuse()
        raise AttributeError(name)

    __getitem__ = __setitem__ = __reduce_ex__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    __torch_function__ = classmethod(_refuse)


def gather(heads: OwnHeads) -> torch.Tensor:
    try:
        return from_shards(heads.shard, heads.text)
    except ShardingError as error:
        raise ShardingError(
            "A KV cache is split by head, so every rank must take part in reading or saving it. To save it "
            f"on one rank, call pickle.dumps(cache) on all and write the result on that one.\n{error}"
        ) from None


class _Copy:
    """All heads of a shard, kept in step with it."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer, self.name, self.heads = layer, name, getattr(layer, name)
        self.own = copy.copy(self.heads)  # the layer may move on to another shard
        self.whole, self.seen = gather(self.own), self._state()
        if self.whole.is_inference():
            with torch.inference_mode(False):  # so that it counts its writes
                self.whole = self.whole.clone()

    def _state(self) -> tuple[int, ...]:
        """Changes with the shard's values, and on all ranks alike."""
        tokens = int(self.layer.get_seq_length()) if self.layer.is_compileable else 0
        return self.heads.edits, write_count(self.own.shard), tokens

    def catch_up(self) -> None:
        if self.heads.is_replaced and self.layer.is_compileable:
            raise self._out_of_date()
        is_held = getattr(self.layer, self.name) is self.heads
        if (
            is_held
            and memory_of(self.heads.shard) == memory_of(self.own.shard)
            and self.seen != self._state()
        ):
            with torch.no_grad():
                self.whole.copy_(gather(self.own))
            self.seen = self._state()

    def write_back(self) -> None:
        if self.heads.is_replaced:
            raise self._out_of_date()
        shard = self.own.shard
        with torch.inference_mode() if shard.is_inference() else contextlib.nullcontext():
            shard.copy_(to_shards(self.whole, self.own.text))
        self.heads.edits += 1
        self.seen = self._state()

    def _out_of_date(self) -> ShardingError:
        return ShardingError(
            f"These {self.name} were read from a KV cache that has since been gathered, or split another "
            f"way. Read layer.{self.name} again."
        )


class GatheredHeads(ReplicatedWeight):
    """A `_Copy`, or a view of one. Writes in place reach the shard. Our graphs get it as a plain tensor."""

    origin: _Copy
    is_view: bool

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return plain(self).detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if torch.compiler.is_dynamo_compiling() and name in _TRACEABLE:
            with without_subclass_overrides():
                result = func(*args, **(kwargs or {}))
            if name != "__get__" or not isinstance(result, torch.Tensor):
                return result
        return _run_in_step(func, name, args, kwargs or {})

    # Compiled alone, it would give one attribute for another: no guard tells their getters apart.
    skip_code(__torch_function__.__func__.__code__)  # type: ignore[attr-defined]


@torch.compiler.disable
def read(layer: Any, name: str) -> torch.Tensor:
    origin = _Copy(layer, name)
    return _watched(origin.whole, origin, is_view=False)


def plain(x: GatheredHeads) -> torch.Tensor:
    with without_subclass_overrides():
        x.origin.catch_up()
        return x.as_subclass(torch.Tensor)


def is_all_of(x: GatheredHeads, held: Any) -> bool:
    return not x.is_view and x.origin.heads is held and x.origin.own.shard is held.shard


def _watched(x: torch.Tensor, origin: _Copy, is_view: bool) -> torch.Tensor:
    watched = x.as_subclass(GatheredHeads)
    watched.origin, watched.is_view = origin, is_view
    return watched


@torch.compiler.disable(reason="It was read from a split KV cache. Pass compiled code a clone of it.")
def _run_in_step(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    with without_subclass_overrides():
        copies = [x for x in tree_leaves((args, kwargs)) if isinstance(x, GatheredHeads)]
        if name in _REBINDING and isinstance(args[0], GatheredHeads) and not args[0].is_view:
            raise _lost_change(args[0])
        for x in copies:
            x.origin.catch_up()
        before = [write_count(x) for x in copies]
        result = func(*args, **kwargs)
        for x in [x for x, count in zip(copies, before, strict=True) if write_count(x) != count]:
            if not x.is_view and not x.is_set_to(x.origin.whole):
                raise _lost_change(x)
            x.origin.write_back()
        if name in ("numpy", "__array__"):
            result.flags.writeable = False  # nothing would see the write
        if func in torch.overrides.get_default_nowrap_functions():
            return result
        origins = {memory_of(x): x.origin for x in copies}

        def watch(x: torch.Tensor) -> torch.Tensor:
            origin = None if isinstance(x, GatheredHeads) else origins.get(memory_of(x))
            return x if origin is None else _watched(x, origin, is_view=True)

        may_hold_views = isinstance(result, torch.Tensor) or type(result) in (tuple, list)
        return tree_map_only(torch.Tensor, watch, result) if may_hold_views else result


def _lost_change(x: GatheredHeads) -> ShardingError:
    name = x.origin.name
    return ShardingError(
        f"layer.{name} of a split KV cache is a copy, and only changes to its values reach the cache. "
        f"Assign first, as in layer.{name} = layer.{name}.clone()."
    )
