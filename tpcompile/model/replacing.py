"""Replaces a model's parameters with sharded ones, and hands on what hung on the old ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from tpcompile.api.marks import MARK_ATTRIBUTE
from tpcompile.api.specs import placements_from_cuts
from tpcompile.compat import own_buffers, own_parameters
from tpcompile.compat.dtensors import rebind, shard_of
from tpcompile.compat.hooks import gradient_hooks, share_accumulation_hooks
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import axes_of

from .parameter.full_tensor import from_first_rank, gathered, is_split, split_as
from .references import forward_to

Cuts = Mapping[Any, tuple[AxisShard, ...]]  # by parameter


def replace_tensors(model: nn.Module, mesh: DeviceMesh, cuts: Cuts) -> list[nn.Parameter]:
    """Parameters and buffers take the values of the mesh's first rank. Returns the old parameters."""
    owners: dict[torch.Tensor, list[tuple[dict[str, Any], str]]] = {}
    for module in model.modules():
        for table in (own_parameters(module), own_buffers(module)):
            for name, tensor in table.items():
                if tensor is not None and _is_to_be_placed(tensor, cuts):
                    owners.setdefault(tensor, []).append((table, name))
    replaced = [old for old in owners if isinstance(old, nn.Parameter) and not isinstance(old, DTensor)]
    for old, places in owners.items():
        new: torch.Tensor
        if isinstance(old, nn.Parameter):
            new = _split_parameter(old, mesh, placements_from_cuts(cuts.get(old, ()), axes_of(mesh)))
        else:
            new = _shared_buffer(old, mesh)
        for table, name in places:
            table[name] = new
    return replaced


def _is_to_be_placed(tensor: torch.Tensor, cuts: Cuts) -> bool:
    """A call for a block may split what the call for its model left whole."""
    return not isinstance(tensor, DTensor) or (bool(cuts.get(tensor)) and not is_split(tensor))


def _shared_buffer(old: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """The same object, since other code may hold it."""
    if not old.is_meta:
        old.data = from_first_rank(old, mesh).to(mesh.device_type)
    return old


def _split(whole: torch.Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Any:
    new = split_as(from_first_rank(shard_of(whole), mesh), mesh, placements)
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
            new.requires_grad_().register_hook(_on_the_whole(hooks))
            new.requires_grad_(old.requires_grad)
        share_accumulation_hooks(old, new)
        forward_to(old, new)
    new.grad = gradient
    return new


def _on_the_whole(hooks: Mapping[int, Callable[..., Any]]) -> Callable[[Any], Any]:
    """The hooks go on seeing a plain tensor. Their handles still remove them from `hooks`."""

    def run(gradient: DTensor) -> torch.Tensor | None:
        if not hooks:
            return None
        whole = gathered(gradient)
        for hook in list(hooks.values()):
            whole = whole if (changed := hook(whole)) is None else changed
        return whole

    return run
