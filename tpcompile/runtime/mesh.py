"""This rank's view of the meshes that a graph uses."""

from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.limits import mesh_excess
from tpcompile.compat import process_group_named
from tpcompile.errors import ShardingError, brief
from tpcompile.layout import Axis, Coordinate, Layout, Split
from tpcompile.layout.ranges import Ranges

from .collectives import Group, places_in
from .context import PROCESS, mesh_context


@dataclass(frozen=True)
class MeshAxis:
    """The line of ranks through this one along an axis."""

    name: str
    ranks: tuple[int, ...]
    place: int
    group: Group
    device_type: str


def axes_of(mesh: DeviceMesh) -> tuple[MeshAxis, ...]:
    if not isinstance(mesh, DeviceMesh):
        raise ShardingError(
            f"The mesh is a {type(mesh).__name__}. Pass a DeviceMesh, as made by "
            "torch.distributed.device_mesh.init_device_mesh."
        )
    if not (context := mesh_context(mesh)).axes:
        if excess := mesh_excess(mesh.shape):
            raise ShardingError(f"The mesh {excess}.")
        context.axes = tuple(_axis_of(mesh, number) for number in range(mesh.ndim))
    return context.axes


def meshes_in_use() -> list[DeviceMesh]:
    """The latest first."""
    meshes = [context.mesh() for context in list(PROCESS.meshes.values()) if context.axes]
    return [mesh for mesh in reversed(meshes) if mesh is not None] if dist.is_initialized() else []


def mesh_along(axis: MeshAxis) -> DeviceMesh:
    """A 1-D mesh of `axis`. It holds the process group, so it is kept with a mesh that holds it anyway."""
    made = next((each.axis_meshes for each in list(PROCESS.meshes.values()) if axis in each.axes), {})
    if axis not in made:
        group = process_group_named(axis.group.name)
        made[axis] = DeviceMesh.from_group(group, axis.device_type, mesh_dim_names=(axis.name,))
    return made[axis]


def _axis_of(mesh: DeviceMesh, number: int) -> MeshAxis:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ShardingError(f"Rank {dist.get_rank()} is not in {mesh}. Use a mesh only on its own ranks.")
    line = tuple(slice(None) if i == number else place for i, place in enumerate(coordinate))
    ranks, group = tuple(mesh.mesh[line].tolist()), mesh.get_group(number)
    places = places_in(ranks, dist.get_process_group_ranks(group))
    name = mesh.mesh_dim_names[number] if mesh.mesh_dim_names else str(number)
    return MeshAxis(name, ranks, coordinate[number], Group(group.group_name, places), mesh.device_type)


def refuse_reordered_ranks(axes: tuple[MeshAxis, ...]) -> None:
    """DTensor cuts by the places in the mesh, and gathers by the ranks in the process group."""
    for axis in axes:
        if list(axis.group.places) != sorted(axis.group.places):
            raise ShardingError(
                f"The mesh axis {_summary(axis)} has its ranks in another order than its process group, so "
                "PyTorch would put a DTensor's shards together wrongly. List the ranks in ascending order."
            )


def backend_of(group_name: str, device_type: str) -> str | None:
    """`dist.get_backend` says "undefined" where PyTorch chose it, as in a job from `init_device_mesh`."""
    pairs = dist.get_backend_config(process_group_named(group_name)).split(",")
    return dict(pair.split(":") for pair in pairs).get(device_type)


def _is_one_line(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Only an axis of all ranks may come in two orders: parallel lines would not know of each other's."""
    return a == b or (sorted(a) == sorted(b) and len(a) == dist.get_world_size())


def _summary(axis: MeshAxis) -> str:
    return f"{axis.name!r} ({axis.device_type} ranks {brief(axis.ranks)})"


class Mesh:
    """One grid made of the axes of several meshes, such as a 2-D mesh and its slices."""

    def __init__(self) -> None:
        self.axes: dict[Axis, MeshAxis] = {}

    def adopt(self, axes: tuple[MeshAxis, ...]) -> tuple[Axis, ...]:
        return tuple(self._adopt(axis) for axis in axes)

    def _adopt(self, new: MeshAxis) -> Axis:
        for axis, known in self.axes.items():
            if known.device_type == new.device_type and _is_one_line(known.ranks, new.ranks):
                return axis
        for known in self.axes.values():
            if len(set(known.ranks) & set(new.ranks)) > 1 or known.device_type != new.device_type:
                raise ShardingError(
                    f"One graph uses the mesh axes {_summary(known)} and {_summary(new)}, which do not form "
                    "a grid. Make one mesh, and take slices of it, such as mesh['tp']."
                )
        name = new.name
        while any(axis.name == name for axis in self.axes):
            name += "'"
        self.axes[axis := Axis(name, len(new.ranks))] = new
        return axis

    def arranged(self, layout: Layout, lines: tuple[MeshAxis, ...]) -> Layout:
        """`layout` gives shares by the places on `lines`, whose ranks this grid may have in another order."""
        places = {
            axis: places_in(line.ranks, self.axes[axis].ranks)
            for axis, line in zip(self.adopt(lines), lines, strict=True)
            if line.ranks != self.axes[axis].ranks
        }

        def rearranged(split: Split) -> Split:
            def owned(rank: Coordinate) -> Ranges:
                return split.owned({a: places[a][i] if a in places else i for a, i in rank.items()})

            return Split.of(split.dim, split.digit, split.axes, owned)

        return Layout.of(layout.shape, map(rearranged, layout.splits), layout.partial) if places else layout

    @property
    def device_type(self) -> str | None:
        return next((axis.device_type for axis in self.axes.values()), None)

    @property
    def coordinate(self) -> dict[Axis, int]:
        return {axis: line.place for axis, line in self.axes.items()}

    @property
    def groups(self) -> dict[Axis, Group]:
        return {axis: line.group for axis, line in self.axes.items()}
