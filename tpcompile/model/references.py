"""Keeps references to a model's old parameters working after `parallelize`.

A parameter cannot become a DTensor in place, since the two are laid out differently in Python's memory.
"""

import copy
import gc
import operator
from typing import Any

import torch
from torch import nn

from tpcompile.api.marks import read_whole
from tpcompile.compat import own_parameters, skip_code
from tpcompile.compat.dtensors import is_tracing

from .containers import mapped
from .parameter.base import on_dtensor
from .parameter.optimizers import split_state


class ReplacedParameter(nn.Parameter):
    """An old parameter, wherever it is still held. It has no memory, and all ops go to its successor."""

    successor: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo looks at the object itself before it traces this method.
        if not torch.compiler.is_dynamo_compiling() and is_tracing():
            return on_dtensor(func, args, kwargs or {})
        args, kwargs = mapped((args, kwargs or {}), ReplacedParameter, _successor)
        return func(*args, **kwargs)

    skip_code(__torch_function__.__func__.__code__)  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.successor)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplacedParameter":
        return _standing_for(copy.deepcopy(self.successor, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.successor], 0)  # so that a file keeps the tie


def _successor(old: ReplacedParameter) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():
        return read_whole(old.successor, "weight", None)
    return old.successor


def _standing_for(new: torch.Tensor) -> Any:
    forward_to(old := nn.Parameter(torch.empty(0, dtype=new.dtype, device=new.device), False), new)
    return old


def forward_to(old: nn.Parameter, new: torch.Tensor) -> None:
    old.grad = None
    old.data = old.new_empty(()).expand(new.shape)
    vars(old).clear()
    vars(old)["successor"], old.__class__ = new, ReplacedParameter


def hand_over_to_holders() -> list[nn.Module]:
    """Optimizers and modules tell parameters apart by identity, so they get the new ones themselves.

    Returns the modules that changed. This looks at every object of the process.
    """
    changed = []
    for holder in gc.get_objects():
        if issubclass(type(holder), torch.optim.Optimizer) and "param_groups" in vars(holder):
            _hand_over_to_optimizer(holder)
        elif issubclass(type(holder), nn.Module) and hasattr(holder, "training"):
            table = own_parameters(holder)
            if new := {name: p.successor for name, p in table.items() if type(p) is ReplacedParameter}:
                table.update(new)
                changed.append(holder)
    return changed


def _hand_over_to_optimizer(optimizer: torch.optim.Optimizer) -> None:
    olds = [p for group in optimizer.param_groups for p in group["params"] if type(p) is ReplacedParameter]
    for group in optimizer.param_groups if olds else ():
        group["params"][:] = [p.successor if type(p) is ReplacedParameter else p for p in group["params"]]
    for old in filter(optimizer.state.__contains__, olds):
        optimizer.state[old.successor] = optimizer.state.pop(old)
    if olds:
        split_state(optimizer)
