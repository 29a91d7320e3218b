"""Changes a model as its plan says: parameters become DTensors, and modules learn to use them."""

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tpcompile.api.roles import NO_ROLES, Roles
from tpcompile.compat import own_parameters
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import axes_of

from .activations import Activations
from .caches import layers_around_caches, split_buffers
from .fully_shard import fully_sharded
from .integration import INTEGRATIONS, inner_model
from .modules import Adaptation, adapt, adaptation_of
from .parameter.full_tensor import annotation_like, laid_out_as, refuse_anothers_shard, splitting_axes
from .replacing import Shardings, hand_over_to_holders, replace_tensors
from .state.uninitialized import note_uninitialized, uninitialized_tensors


def distribute(
    model: nn.Module,
    mesh: DeviceMesh,
    shardings: Shardings,
    roles: Roles | None = None,
    activations: Mapping[nn.Module, Activations] = MappingProxyType({}),
) -> list[weakref.ref[nn.Parameter]]:
    """Parameters that are sharded already stay as they are. Returns the old ones, for `update_holders`.

    Without `roles`, new parameters and modules take those that the model has.
    """
    if roles is None:
        roles, axes = roles_of(model) or NO_ROLES, axes_of(mesh)
        new = (p for p in model.parameters() if not isinstance(p, DTensor))
        shardings = {p: fully_sharded(shardings.get(p, ()), p.shape, axes, roles) for p in new}
    replaced = list(map(weakref.ref, replace_tensors(model, mesh, shardings)))
    roots, on_meta = (model, inner_model(model)), bool(uninitialized_tensors(model))
    for module in model.modules():
        is_root = module in roots
        prepare(module, roles, activations.get(module), is_root, on_meta and is_root)
    for root in roots:
        note_axes(root, mesh)
    return replaced


def prepare(
    module: nn.Module,
    roles: Roles = NO_ROLES,
    activations: Activations | None = None,
    is_root: bool = False,
    on_meta: bool = False,
) -> None:
    """Lets one module use its DTensor parameters. A later call can only add to its forward."""
    if adaptation_of(module) is None:
        _adapt(module, roles, is_root, on_meta)
    _extend_forward(module, activations)
    for integration in INTEGRATIONS.values():
        integration.prepare(module)


def note_axes(root: nn.Module, mesh: DeviceMesh) -> None:
    """Records which axes shard the model's weights, and which hold replicas."""
    if adaptation := adaptation_of(root):
        split = (p for p in root.parameters() if isinstance(p, DTensor))
        used = tuple(dict.fromkeys(axis for p in split for axis in splitting_axes(p)))
        others = tuple(axis for axis in axes_of(mesh) if axis not in used)
        adapt(root, adaptation._replace(weight_axes=used, replica_axes=others))


def split_caches(model: nn.Module, mesh: DeviceMesh, shards: Mapping[str, AxisShard]) -> None:
    """By the buffers' names."""
    if shards:
        split_buffers(model, mesh, shards)
        for layer, path in layers_around_caches(model):
            note_cache(layer, path)


def note_cache(layer: nn.Module, path: str) -> None:
    if (adaptation := adaptation_of(layer)) and path not in adaptation.caches:
        adapt(layer, adaptation._replace(caches=(*adaptation.caches, path)))


def update_holders(replaced: list[weakref.ref[nn.Parameter]]) -> None:
    """Gives the new parameters to earlier optimizers, and to other modules that share a weight."""
    if any(old() is not None for old in replaced):
        for module in hand_over_to_holders():
            if adaptation_of(module) is None:
                prepare(module)


def was_parallelized(model: nn.Module) -> bool:
    return any(adaptation_of(module) is not None for module in model.modules())


def roles_of(model: nn.Module) -> Roles | None:
    """Those of an earlier call of `parallelize`, on the model or on a part of it."""
    found = [each.roles for each in map(adaptation_of, model.modules()) if each and each.parameters]
    return max(found, key=lambda roles: len(roles.keywords()), default=None)


def uses_fsdp(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def stored_shardings(model: nn.Module) -> dict[Any, tuple[AxisShard, ...]]:
    return {p: annotation_like(p).shards for p in model.parameters() if isinstance(p, DTensor)}


def _adapt(module: nn.Module, roles: Roles, is_root: bool, on_meta: bool) -> None:
    names = tuple(name for name, parameter in own_parameters(module).items() if parameter is not None)
    has_weights = is_root or next(module.parameters(), None) is not None
    has_weights &= type(module).forward is not nn.Module.forward
    adaptation = Adaptation(names, roles if names else NO_ROLES, has_weights, is_root, on_meta)
    if adaptation != Adaptation() or any(each.members(type(module), False) for each in INTEGRATIONS.values()):
        adapt(module, adaptation)
    if is_root or names:
        module.register_load_state_dict_pre_hook(shard_loaded_tensors)
    if on_meta:
        module.register_load_state_dict_post_hook(note_uninitialized)
        note_uninitialized(module)


def _extend_forward(module: nn.Module, activations: Activations | None) -> None:
    """Runs at every call of `parallelize`, since a later one may add layouts or shard more weights."""
    old = adaptation_of(module) or Adaptation()
    names = (
        name for name, each in INTEGRATIONS.items() if name in old.wrapped_by or each.wraps_forward(module)
    )
    new = old._replace(wrapped_by=tuple(names))
    if activations:
        new = new._replace(activations=activations.after(old.activations))
    if new != old:
        adapt(module, new)


def shard_loaded_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, which works on its own copy of the dict."""
    for name, value in state.items():  # the root sees all of them, before anything is loaded
        if type(value) is DTensor and name.startswith(prefix):
            refuse_anothers_shard(value, name)
    for name, parameter in own_parameters(module).items():
        value = state.get(prefix + name)
        if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
            state[prefix + name] = laid_out_as(value, parameter)
