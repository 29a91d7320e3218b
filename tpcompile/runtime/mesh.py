"""This rank's view of the meshes that a graph uses."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.limits import mesh_excess
from tpcompile.compat import process_group_named
from tpcompile.compat.groups import mesh_groups, open_group, placeholder_group
from tpcompile.compat.patches import Scope, listing_groups
from tpcompile.errors import ShardingError, brief
from tpcompile.layout import Axis, Coordinate, Layout, Split
from tpcompile.layout.ranges import Ranges

from .collectives import Group, indices_in
from .context import PROCESS, GroupContext, group_context, mesh_context


@dataclass(frozen=True)
class MeshAxis:
    """An axis as this rank sees it: the ranks that differ from it only along the axis. It is plain data."""

    name: str
    ranks: tuple[int, ...]
    index: int  # of this rank in `ranks`
    group: Group
    device_type: str

    def to_json(self) -> dict[str, Any]:
        fields = {"name": self.name, "ranks": _as_ranges(self.ranks), "index": self.index}
        order = {"order": _as_ranges(self.group.indices)} if self.group.is_reordered else {}
        return fields | {"group": self.group.name, **order, "device": self.device_type}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "MeshAxis":
        ranks = _from_ranges(fields["ranks"])
        group = Group(fields["group"], _from_ranges(fields.get("order", f"0:{len(ranks)}")))
        return MeshAxis(fields["name"], ranks, fields["index"], group, fields["device"])

    def is_of_this_rank(self) -> bool:
        """Whether this process has the rank and the process group that the axis names."""
        try:
            members = dist.get_process_group_ranks(process_group_named(self.group.name))
        except RuntimeError:  # no group has that name
            return False
        expected = [self.ranks[i] for i in self.group.indices]
        return members == expected and self.ranks[self.index] == dist.get_rank()


@functools.cache
def _as_ranges(numbers: tuple[int, ...]) -> str:
    """Distinct numbers as ranges, so that a large mesh has a short text: (0, 2, 4, 5) is "0:5:2,5:6"."""
    runs: list[range] = []
    for n in numbers:
        last = runs[-1] if runs else range(0)
        if len(last) == 1 or (last and n - last[-1] == last.step):
            runs[-1] = range(last.start, n + (1 if n > last[-1] else -1), n - last[-1])
        else:
            runs.append(range(n, n + 1))
    return ",".join(f"{run.start}:{run.stop}" + f":{run.step}" * (run.step != 1) for run in runs)


def _from_ranges(text: str) -> tuple[int, ...]:
    return tuple(n for run in text.split(",") for n in range(*map(int, run.split(":"))))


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


def _axis_of(mesh: DeviceMesh, number: int) -> MeshAxis:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ShardingError(f"Rank {dist.get_rank()} is not in {mesh}. Use a mesh only on its own ranks.")
    along = tuple(slice(None) if i == number else index for i, index in enumerate(coordinate))
    ranks, group = tuple(mesh.mesh[along].tolist()), mesh.get_group(number)
    indices = indices_in(ranks, dist.get_process_group_ranks(group))
    name = mesh.mesh_dim_names[number] if mesh.mesh_dim_names else str(number)
    return MeshAxis(name, ranks, coordinate[number], Group(group.group_name, indices), mesh.device_type)


def refuse_reordered_ranks(axes: tuple[MeshAxis, ...]) -> None:
    """DTensor shards in the order of the mesh, and gathers in the order of the process group."""
    if axis := next((axis for axis in axes if axis.group.is_reordered), None):
        raise ShardingError(
            f"The mesh axis {_summary(axis)} has its ranks in another order than its process group, so "
            "PyTorch would put a DTensor's shards together wrongly. List the ranks in ascending order."
        )


def backend_of(group_name: str, device_type: str) -> str | None:
    """`dist.get_backend` says "undefined" where PyTorch chose it, as in a job from `init_device_mesh`."""
    pairs = dist.get_backend_config(process_group_named(group_name)).split(",")
    return dict(pair.split(":") for pair in pairs).get(device_type)


def _is_same_axis(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Only an axis of all ranks may come in two orders: a rank cannot see the order in other groups."""
    return a == b or (sorted(a) == sorted(b) and len(a) == dist.get_world_size())


def _summary(axis: MeshAxis) -> str:
    return f"{axis.name!r} ({axis.device_type} ranks {brief(axis.ranks)})"


class Mesh:
    """One grid made of the axes of several meshes, such as a 2-D mesh and its slices."""

    def __init__(self) -> None:
        self.axes: dict[Axis, MeshAxis] = {}

    def adopt(self, axes: tuple[MeshAxis, ...]) -> tuple[Axis, ...]:
        """The grid's axis for each of `axes`. Those that it lacks are added."""
        return tuple(self._adopt(axis) for axis in axes)

    def _adopt(self, new: MeshAxis) -> Axis:
        for axis, known in self.axes.items():
            if known.device_type == new.device_type and _is_same_axis(known.ranks, new.ranks):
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

    def arranged(self, layout: Layout, axes: tuple[MeshAxis, ...]) -> Layout:
        """Converts `layout` from the order of ranks in `axes` to this grid's, which may differ."""
        indices = {
            axis: indices_in(given.ranks, self.axes[axis].ranks)
            for axis, given in zip(self.adopt(axes), axes, strict=True)
            if given.ranks != self.axes[axis].ranks
        }

        def rearranged(split: Split) -> Split:
            def owned(rank: Coordinate) -> Ranges:
                return split.owned({a: indices[a][i] if a in indices else i for a, i in rank.items()})

            return Split.of(split.dim, split.digit, split.axes, owned)

        return Layout.of(layout.shape, map(rearranged, layout.splits), layout.partial) if indices else layout

    @property
    def device_type(self) -> str | None:
        return next((axis.device_type for axis in self.axes.values()), None)

    @property
    def coordinate(self) -> dict[Axis, int]:
        return {axis: x.index for axis, x in self.axes.items()}

    @property
    def groups(self) -> dict[Axis, Group]:
        return {axis: x.group for axis, x in self.axes.items()}


def _world() -> GroupContext:
    """The default group's context, which lists the groups that have yet to be made."""
    assert dist.group.WORLD is not None
    return group_context(dist.group.WORLD.group_name)


def axis_through(name: str, ranks: tuple[int, ...], device_type: str) -> MeshAxis:
    """An axis that is given as a list of ranks, with no DeviceMesh, as the XLA-style op gives it.

    Making a process group waits for its ranks, and one rank may compile alone. So a graph is compiled against
    a placeholder with the group's name, and `open_groups` makes the group when the graph first runs.
    """
    members, names = tuple(sorted(ranks)), _world().late_group_names
    if members not in names:  # a rank that compiles again must choose the group that its peers once did
        names[members] = _name_of_group(members)
    group = Group(names[members], indices_in(ranks, members))
    return MeshAxis(name, ranks, ranks.index(dist.get_rank()), group, device_type)


def _name_of_group(members: tuple[int, ...]) -> str:
    """Each group takes memory, so one that a mesh has made is used again."""
    for group in (*mesh_groups(), dist.group.WORLD):
        is_usable = dist.get_backend(group) == dist.get_backend()
        if group is not None and is_usable and tuple(dist.get_process_group_ranks(group)) == members:
            return group.group_name
    name = f"tpcompile_{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
    _world().placeholders[name] = placeholder_group(name, members)
    return name


def lacks_its_group(axis: MeshAxis) -> bool:
    return dist.is_initialized() and axis.group.name in _world().placeholders


def with_placeholder_groups() -> Scope:
    """Lets a compile ask PyTorch about the groups that have yet to be made."""
    if not dist.is_initialized():
        return contextlib.nullcontext()
    members = {name: ranks for ranks, name in _world().late_group_names.items()}
    return listing_groups({group: (name, members[name]) for name, group in _world().placeholders.items()})


def open_groups(axes: Iterable[MeshAxis]) -> None:
    """The ranks of each axis call this together."""
    for axis in filter(lacks_its_group, axes):
        open_group(axis.group.name, sorted(axis.ranks), torch.device(axis.device_type))
        del _world().placeholders[axis.group.name]
