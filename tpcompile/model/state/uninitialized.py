"""Tensors that have no values yet, and the refusal to run a model that holds any."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tpcompile.compat.dtensors import shard_of
from tpcompile.errors import ShardingError
from tpcompile.model.parameter.gathering import targets_of
from tpcompile.runtime.annotation import refusal
from tpcompile.runtime.boundary import MARK

# Above zero while the model may hold blanks. Raising it makes compiled code look again.
_DOUBT = "_tpcompile_may_lack_values"
# By id, since Dynamo in torch 2.11 cannot hand a module to a constant function.
_watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class BlankBuffer(torch.Tensor):
    """A buffer that has memory but was never written. It becomes a plain tensor once it is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_write = func in (torch.Tensor.__getitem__, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
        target = args[0] if may_write else next(iter(targets_of(func, args, kwargs or {})), None)
        if type(target) is BlankBuffer:
            target.__class__ = torch.Tensor  # type: ignore[assignment]
            for model in list(_watched.values()):  # guards may miss a change of class
                if doubt := getattr(model, _DOUBT, 0):
                    setattr(model, _DOUBT, doubt + 1)
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def poisoned(t: torch.Tensor) -> torch.Tensor:
    """Fills `t` so that a part which nothing writes shows."""
    return t.fill_(float("nan") if t.is_floating_point() or t.is_complex() else 0)


def blank_buffer(like: torch.Tensor, device: Any) -> BlankBuffer:
    return poisoned(torch.empty(like.shape, dtype=like.dtype, device=device)).as_subclass(BlankBuffer)


def is_blank(t: torch.Tensor) -> bool:
    return type(t) is BlankBuffer or t.is_meta


def holds_poison(t: torch.Tensor) -> bool:
    return is_blank(t) or bool(shard_of(t).isnan().any())


def named_tensors(model: nn.Module, repeats: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=not repeats)
    yield from model.named_buffers(remove_duplicate=not repeats)


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def note_blanks(model: nn.Module, *_: Any) -> None:
    _watched[id(model)] = model
    holds_any = any(is_blank(t) for _, t in named_tensors(model))
    setattr(model, _DOUBT, getattr(model, _DOUBT, 0) + 1 if holds_any else 0)


def refuse_blanks(base: Any, members: dict[str, Any]) -> None:
    """Adds to the members of a model's class."""

    inner_set_state = members.get("__setstate__", base.__setstate__)

    def set_state(self: nn.Module, state: Any) -> None:  # of a copy
        inner_set_state(self, state)
        _watched[id(self)] = self

    members |= {"forward": _refusing(members["forward"]), "__setstate__": set_state}


def _refusing(inner: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (doubt := getattr(self, _DOUBT, 0)) != 0:
            # Only buffers are traced: a parameter that Dynamo has seen cannot be given memory in place.
            if text := _refusal(id(self), tuple(is_blank(buffer) for buffer in self.buffers())):
                return MARK(torch.empty(0 * doubt), text)  # raises when it runs
            if not torch.compiler.is_dynamo_compiling():
                note_blanks(self)
        return inner(self, *args, **kwargs)

    # Dynamo's cache and its recompile limit belong to the code object.
    forward.__code__ = forward.__code__.replace(co_qualname=inner.__qualname__)
    return functools.wraps(inner)(forward)


@torch.compiler.assume_constant_result
def _refusal(model: int, blank_buffers: tuple[bool, ...]) -> str:
    blanks = {name: t for name, t in named_tensors(_watched[model]) if is_blank(t)}
    if on_meta := [name for name, t in blanks.items() if t.is_meta]:
        message = (
            f"The model cannot run, because it is still on the meta device: {listed(on_meta)}. Call "
            "tpcompile.materialize(model, checkpoint) to load it, or materialize(model) to initialise it."
        )
    else:
        message = (
            f"The model cannot run, because to_empty left buffers with no values: {listed(list(blanks))}. "
            "No checkpoint holds them, so compute them again, and assign them or copy them in."
        )
    return refusal(ShardingError(message)) if blanks else ""
