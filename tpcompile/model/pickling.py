"""What the pickle of a parallelized module holds besides its state: plain data that names no class of ours.

Its parameters are stored as full tensors. In a job that has their mesh, they are sharded again as they load.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.api.roles import Roles
from tpcompile.compat import own_parameters
from tpcompile.compat.placements import key_of, sections_of
from tpcompile.runtime.mesh import MeshAxis, axes_of, meshes_in_use

from .activations import Activations, LayoutMark, OutputPlacement
from .parameter.full_tensor import refuse_anothers_shard, split_as
from .replacing import ReplacedParameter, forward_to

_LAYOUTS = "_tpcompile_layouts"
_RECORDS: dict[str, Any] = {
    "activations": Activations,
    "mark": LayoutMark,
    "output": OutputPlacement,
    "roles": Roles,
}


def _description(mesh: DeviceMesh) -> tuple[Any, ...]:
    """Unlike the mesh itself, this is the same on all its ranks."""
    return mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names


def _meshes_like(described: tuple[Any, ...] | None) -> list[DeviceMesh]:
    return [mesh for mesh in meshes_in_use() if _description(mesh) == described]


def to_plain(x: Any) -> Any:
    """A record of ours becomes a list of its kind and its fields."""
    if isinstance(x, MeshAxis):
        described = next((_description(mesh) for mesh in meshes_in_use() if x in axes_of(mesh)), None)
        return ["axis", described, x.to_json()]
    if not isinstance(x, tuple):
        return x
    kind = next((name for name, record in _RECORDS.items() if type(x) is record), None)
    return tuple(map(to_plain, x)) if kind is None else [kind, *map(to_plain, x)]


def from_plain(x: Any) -> Any:
    if type(x) is not list:
        return tuple(map(from_plain, x)) if type(x) is tuple else x
    if x[0] != "axis":
        return _RECORDS[x[0]](*map(from_plain, x[1:]))
    described, stored = x[1], MeshAxis.from_json(x[2])
    # Another rank or job may have written the file. This rank then has its own place and process group.
    own = [axis for mesh in _meshes_like(described) for axis in axes_of(mesh) if axis.name == stored.name]
    return own[0] if own and stored not in own else stored


def layouts_for_pickle(module: nn.Module) -> dict[str, Any]:
    split = {name: p for name, p in own_parameters(module).items() if isinstance(p, DTensor)}
    layouts = {
        name: (_description(p.device_mesh), p.placements, *map(to_plain, map(sections_of, p.placements)))
        for name, p in split.items()
    }
    return {_LAYOUTS: layouts} if layouts else {}


def restore(module: nn.Module, state: dict[str, Any], set_state: Callable[[nn.Module, Any], None]) -> None:
    """Sets the module's state with its class's own `set_state`, and then shards its parameters again."""
    layouts = state.pop(_LAYOUTS, {})
    set_state(module, state)
    table = own_parameters(module)
    for name, parameter in table.items():
        if type(parameter) is DTensor and dist.is_initialized():  # the model would run, with wrong results
            refuse_anothers_shard(parameter, f"{type(module).__name__}.{name}")
    for name, (described, placements, *sections) in layouts.items():
        for each in filter(None, sections):
            key_of(each)
        if isinstance(old := table[name], DTensor):  # in a deep copy, or from a rank's own file
            continue
        if (meshes := _meshes_like(described)) and not isinstance(old, ReplacedParameter):  # else it is tied
            values = split_as(old.detach(), meshes[0], placements)
            values = values if old.is_meta else values.to(meshes[0].device_type)
            forward_to(old, nn.Parameter(values, old.requires_grad))
        table[name] = old.successor if isinstance(old, ReplacedParameter) else old
