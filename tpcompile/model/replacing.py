"""Replaces a model's parameters with sharded ones, and keeps references to the old ones working.

A parameter cannot become a DTensor in place, since the two are laid out differently in Python's memory.
"""

import copy
import gc
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from tpcompile.api.marks import MARK_ATTRIBUTE, read_full
from tpcompile.api.specs import placements_from_shards
from tpcompile.compat import own_buffers, own_parameters, skip_code
from tpcompile.compat.dtensors import is_tracing, rebind, shard_of
from tpcompile.compat.hooks import gradient_hooks, share_accumulation_hooks
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import axes_of

from .containers import mapped
from .parameter.base import on_dtensor
from .parameter.full_tensor import from_first_rank, gathered, is_split, split_as
from .parameter.optimizers import split_state

Shardings = Mapping[Any, tuple[AxisShard, ...]]  # by parameter


def replace_tensors(model: nn.Module, mesh: DeviceMesh, shardings: Shardings) -> list[nn.Parameter]:
    """Parameters and buffers take the values of the mesh's first rank. Returns the old parameters."""
    owners: dict[torch.Tensor, list[tuple[dict[str, Any], str]]] = {}
    for module in model.modules():
        for table in (own_parameters(module), own_buffers(module)):
            for name, tensor in table.items():
                if tensor is not None and _is_to_be_placed(tensor, shardings):
                    owners.setdefault(tensor, []).append((table, name))
    replaced = [old for old in owners if isinstance(old, nn.Parameter) and not isinstance(old, DTensor)]
    for old, places in owners.items():
        if isinstance(old, nn.Parameter):
            new = _split_parameter(old, mesh, placements_from_shards(shardings.get(old, ()), axes_of(mesh)))
            for table, name in places:
                table[name] = new
        elif not old.is_meta:  # a buffer stays the same object, since other code may hold it
            old.data = from_first_rank(old, mesh).to(mesh.device_type)
    return replaced


def _is_to_be_placed(tensor: torch.Tensor, shardings: Shardings) -> bool:
    """A later call of `parallelize` may shard a parameter that an earlier one left replicated."""
    return not isinstance(tensor, DTensor) or (bool(shardings.get(tensor)) and not is_split(tensor))


def _split(full: torch.Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Any:
    new = split_as(from_first_rank(shard_of(full), mesh), mesh, placements)
    return new if new.is_meta else new.to(mesh.device_type)


def _split_parameter(old: nn.Parameter, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> nn.Parameter:
    values = _split(old, mesh, placements)
    gradient = None if old.grad is None else _split(old.grad, mesh, placements)
    new: nn.Parameter
    if isinstance(old, DTensor):
        rebind(old, values)
        new = old
    else:
        new = nn.Parameter(values, old.requires_grad)
        vars(new).update({key: value for key, value in vars(old).items() if key != MARK_ATTRIBUTE})
        if hooks := gradient_hooks(old):
            new.requires_grad_().register_hook(_on_full_gradient(hooks))
            new.requires_grad_(old.requires_grad)
        share_accumulation_hooks(old, new)
        forward_to(old, new)
    new.grad = gradient
    return new


def _on_full_gradient(hooks: Mapping[int, Callable[..., Any]]) -> Callable[[Any], Any]:
    """The hooks go on seeing a plain tensor. Their handles still remove them from `hooks`."""

    def run(gradient: DTensor) -> torch.Tensor | None:
        if not hooks:
            return None
        full = gathered(gradient)
        for hook in list(hooks.values()):
            full = full if (changed := hook(full)) is None else changed
        return full

    return run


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

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        new = copy.deepcopy(self.successor, memo)
        forward_to(old := nn.Parameter(torch.empty(0, dtype=new.dtype, device=new.device), False), new)
        return old

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.successor], 0)  # so that a file keeps the tie


def _successor(old: ReplacedParameter) -> torch.Tensor:
    if torch.compiler.is_dynamo_compiling():
        return read_full(old.successor, "weight")
    return old.successor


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
