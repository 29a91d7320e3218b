"""A pickled model holds whole parameters. In a job that has its mesh, they are split again as they load."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.compat import own_parameters
from tpcompile.runtime.mesh import meshes_in_use

from .parameter.full_tensor import split_as
from .references import ReplacedParameter, forward_to

_LAYOUTS = "_tpcompile_layouts"


def _description(mesh: DeviceMesh) -> tuple[Any, ...]:
    """Unlike the mesh itself, this is the same on all its ranks."""
    return mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names


def layouts_for_pickle(module: nn.Module) -> dict[str, Any]:
    split = {name: p for name, p in own_parameters(module).items() if isinstance(p, DTensor)}
    layouts = {name: (_description(p.device_mesh), p.placements) for name, p in split.items()}
    return {_LAYOUTS: layouts} if layouts else {}


def splitting_again(inner: Callable[[nn.Module, Any], None]) -> Callable[[nn.Module, Any], None]:
    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        layouts = state.pop(_LAYOUTS, {})
        inner(self, state)
        table = own_parameters(self)
        for name, (described, placements) in layouts.items():
            if isinstance(old := table[name], DTensor):  # in a deep copy, or from a rank's own file
                continue
            mesh = next((mesh for mesh in meshes_in_use() if _description(mesh) == described), None)
            if mesh is not None and not isinstance(old, ReplacedParameter):  # a tied one may be done
                values = split_as(old.detach(), mesh, placements)
                values = values if old.is_meta else values.to(mesh.device_type)
                forward_to(old, nn.Parameter(values, old.requires_grad))
            table[name] = old.successor if isinstance(old, ReplacedParameter) else old

    return set_state
