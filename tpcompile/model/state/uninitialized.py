"""Tensors that have no values yet, and the refusal to run a model that holds any."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tpcompile.compat.dtensors import shard_of
from tpcompile.errors import ShardingError
from tpcompile.runtime.annotation import refusal
from tpcompile.runtime.boundary import MARK

from ..parameter.gathering import targets_of

# A model's attribute: 0 once all its tensors have values. Until then it grows whenever a tensor may have been
# given values, which fails Dynamo's guard on it, so that compiled code checks the model again.
_VERSION = "_tpcompile_uninitialized_version"
# By id, since Dynamo in torch 2.11 cannot hand a module to a constant function.
_watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class UninitializedBuffer(torch.Tensor):
    """A buffer that has memory but was never written. It becomes a plain tensor once it is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_write = func in (torch.Tensor.__getitem__, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
        target = args[0] if may_write else next(iter(targets_of(func, args, kwargs or {})), None)
        if type(target) is UninitializedBuffer:
            target.__class__ = torch.Tensor  # type: ignore[assignment]
            for model in list(_watched.values()):  # guards may miss a change of class
                if version := getattr(model, _VERSION, 0):
                    setattr(model, _VERSION, version + 1)
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def poisoned(t: torch.Tensor) -> torch.Tensor:
    """Fills `t` with NaN where its type has one, so that elements which nothing writes can be found."""
    return t.fill_(float("nan") if t.is_floating_point() or t.is_complex() else 0)


def uninitialized_buffer(like: torch.Tensor, device: Any) -> UninitializedBuffer:
    return poisoned(torch.empty(like.shape, dtype=like.dtype, device=device)).as_subclass(UninitializedBuffer)


def is_uninitialized(t: torch.Tensor) -> bool:
    return type(t) is UninitializedBuffer or t.is_meta


def holds_poison(t: torch.Tensor) -> bool:
    return is_uninitialized(t) or bool(shard_of(t).isnan().any())


def named_tensors(model: nn.Module, repeats: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=not repeats)
    yield from model.named_buffers(remove_duplicate=not repeats)


def uninitialized_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: t for name, t in named_tensors(model) if is_uninitialized(t)}


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def watch(model: nn.Module) -> None:
    _watched[id(model)] = model


def note_uninitialized(model: nn.Module, *_: Any) -> None:
    """Call this after tensors of `model` have gained or lost their values."""
    watch(model)
    setattr(model, _VERSION, getattr(model, _VERSION, 0) + 1 if uninitialized_tensors(model) else 0)


def refusing_to_run(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model's forward, to raise while any of its tensors has no values."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, _VERSION, 0) != 0:
            # Only buffers are traced: a parameter that Dynamo has seen cannot be given memory in place.
            if text := _refusal(id(self), tuple(is_uninitialized(buffer) for buffer in self.buffers())):
                return MARK(torch.empty(0), text)  # raises when it runs
            if not torch.compiler.is_dynamo_compiling():
                note_uninitialized(self)
        return inner(self, *args, **kwargs)

    return forward


@torch.compiler.assume_constant_result
def _refusal(model: int, guarded: tuple[bool, ...]) -> str:
    """`guarded` is passed only so that Dynamo reads the buffers, and guards on them."""
    uninitialized = uninitialized_tensors(_watched[model])
    if on_meta := [name for name, t in uninitialized.items() if t.is_meta]:
        message = (
            f"The model cannot run, because it is still on the meta device: {listed(on_meta)}. Call "
            "tpcompile.materialize(model, checkpoint) to load it, or materialize(model) to initialise it."
        )
    else:
        message = (
            "The model cannot run, because to_empty left buffers with no values: "
            f"{listed(list(uninitialized))}. No checkpoint holds them, so compute them again, and assign "
            "them or copy them in."
        )
    return refusal(ShardingError(message)) if uninitialized else ""
