"""Runs a model's own initialisation on the tensors that have no values, for `materialize` and `to_empty`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tpcompile.compat import memory_of, own_buffers
from tpcompile.compat.dtensors import shard_of

from ..integration import INTEGRATIONS
from ..parameter.base import name_of
from ..parameter.gathering import targets_of
from ..parameter.views import GlobalView
from .uninitialized import is_uninitialized, named_tensors, note_uninitialized, uninitialized_buffer

Initializer = Callable[[Any], object]


def initialize(model: nn.Module, wanted: set[torch.Tensor], init: Initializer | None = None) -> None:
    """Every tensor that is not `wanted` keeps its values."""
    with torch.no_grad(), _SkipWrites(t for _, t in named_tensors(model) if t not in wanted):
        _visit(model, _reset, set(wanted))
        for integration in INTEGRATIONS.values():
            integration.after_initializing(model, wanted)
        if init is not None:
            init(model)


def keeping_buffers(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `to_empty`. No checkpoint would bring back a buffer that is not persistent, such as RoPE's."""

    @functools.wraps(inner)
    def to_empty(self: nn.Module, *, device: Any, recurse: bool = True) -> Any:
        saved = set(self.state_dict(keep_vars=True).values())
        tables = [own_buffers(module) for module in (self.modules() if recurse else [self])]
        places = [
            (t, name, old) for t in tables for name, old in t.items() if old is not None and old not in saved
        ]
        inner(self, device=device, recurse=recurse)
        for table, name, old in places:
            if not table[name].is_meta:
                table[name] = uninitialized_buffer(old, device) if is_uninitialized(old) else old.to(device)
        if any(map(_library_initializer, self.modules())):
            initialize(self, {table[name] for table, name, old in places if is_uninitialized(old)})
        note_uninitialized(self)
        return self

    return to_empty


def _library_initializer(module: nn.Module) -> Initializer | None:
    return next(filter(None, (each.initializer(module) for each in INTEGRATIONS.values())), None)


def _reset(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()


def _visit(module: nn.Module, initializer: Initializer, waiting: set[torch.Tensor]) -> bool:
    """Children first, as when the model is built. A tied weight is left to its first owner."""
    initializer = _library_initializer(module) or initializer
    below = [_visit(child, initializer, waiting) for child in module.children()]
    own = waiting & {*module.parameters(recurse=False), *module.buffers(recurse=False)}
    if not own and not any(below):
        return False
    waiting -= own
    initializer(module)
    return True


class _SkipWrites(TorchFunctionMode):
    """Skips writes to these tensors, and to their views."""

    def __init__(self, protected: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._protected = set(map(_memory, protected))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in targets_of(func, args, kwargs or {}):
            if not target.is_meta and _memory(target) in self._protected:
                return None if name_of(func) == "data=" else target
        return func(*args, **(kwargs or {}))


def _memory(t: torch.Tensor) -> Any:
    return memory_of(shard_of(t.rows.base if isinstance(t, GlobalView) else t))
