"""Reads version 1 of the pickles of a parallelized model or a `Plan`, as `torch.save` wrote them.

They name classes and functions in modules that no longer exist. Pickle finds a module in `sys.modules`, so
each of those is a stand-in there, which holds only the stored names. Later pickles name `tpcompile` alone.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.plan import Plan
from tpcompile.api.roles import Roles
from tpcompile.compat import own_parameters
from tpcompile.compat.hooks import remove_state_dict_hook
from tpcompile.runtime.collectives import Group
from tpcompile.runtime.mesh import MeshAxis

from .activations import Activations, LayoutMark, OutputPlacement
from .distribute import note_axes, prepare
from .parameter.full_tensor import widest_mesh
from .parameter.storing import load_shard
from .pickling import restore
from .state.uninitialized import UninitializedBuffer


class _StoredRoot(NamedTuple):
    is_root: bool = False
    on_meta: bool = False


class _StoredAdaptation(NamedTuple):
    """The fields in their stored order. Those that the module itself reveals are worked out again."""

    parameters: tuple[str, ...]
    sequence_axis: str | None
    has_weights: bool
    uses_cache: bool
    root: _StoredRoot | None
    activations: Activations | None
    mesh_ndim: int


def _stored_hook(*_: Any) -> None:
    """Stands for each of our hooks on `state_dict` and `load_state_dict`, until `prepare` adds today's."""


def _axis(stored: Any) -> MeshAxis:
    group = Group(stored.group.name, stored.group.places)
    return MeshAxis(stored.name, stored.ranks, stored.place, group, stored.device_type)


def _new_module(base: Any, stored: _StoredAdaptation) -> Any:
    """An empty module, which is migrated once pickle gives it its state. Its children are ready by then."""

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = base
        state.pop("_tpcompile_may_lack_values", None)
        state.pop("_tpcompile_sequence_axis", None)
        restore(module, state, base.__setstate__)
        remove_state_dict_hook(module, _stored_hook)
        for parameter in own_parameters(module).values():
            if isinstance(parameter, DTensor):
                load_shard(parameter)
        root, layouts = stored.root or _StoredRoot(), stored.activations
        roles = Roles(sequence_parallel=(stored.sequence_axis,) if stored.sequence_axis else ())
        prepare(module, roles, layouts and layouts._replace(axis=_axis(layouts.axis)), *root)
        if root.is_root and dist.is_initialized() and (mesh := widest_mesh(module.parameters())):
            note_axes(module, mesh)

    members = {"__setstate__": set_state, "__module__": base.__module__}
    return object.__new__(type(base.__name__, (base,), members))


_STORED_NAMES: dict[str, dict[str, Any]] = {
    "frontend": {},
    "frontend.activations": {"Activations": Activations, "Hold": LayoutMark, "Exit": OutputPlacement},
    "frontend.distribute": {"_Extension": _StoredRoot},
    "frontend.modules": {"Adaptation": _StoredAdaptation, "_new_instance": _new_module},
    "frontend.plan": {"Plan": Plan},
    "frontend.state": {},
    "frontend.state.blanks": {"BlankBuffer": UninitializedBuffer, "note_blanks": _stored_hook},
    "frontend.state.methods": {"split_whole_tensors": _stored_hook, "warn_of_misplaced_shards": _stored_hook},
    "runtime.transport": {"Group": SimpleNamespace},
}
for _path, _names in _STORED_NAMES.items():
    _module = sys.modules[f"tpcompile.{_path}"] = ModuleType(f"tpcompile.{_path}")
    vars(_module).update(_names)
