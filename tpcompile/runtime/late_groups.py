"""Mesh axes for lines of ranks that no DeviceMesh stands behind.

Making a process group waits for its ranks, and one rank may compile alone. So a graph is compiled against
the group's name, and the group is made when the graph first runs.
"""

import hashlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from tpcompile.compat.late_groups import mesh_groups, open_group, stand_in_for_group
from tpcompile.compat.patches import Scope, listing_groups

from .collectives import Group, places_in
from .mesh import MeshAxis


@dataclass
class _World:
    # Kept, since a rank that compiles again must choose as its peers once did.
    names: dict[tuple[int, ...], str] = field(default_factory=dict)
    unopened: dict[str, dist.ProcessGroup] = field(default_factory=dict)  # the stand-ins, by name


_WORLDS: weakref.WeakKeyDictionary[dist.ProcessGroup, _World] = weakref.WeakKeyDictionary()


def _world() -> _World:
    assert dist.group.WORLD is not None
    return _WORLDS.setdefault(dist.group.WORLD, _World())


def axis_through(name: str, ranks: tuple[int, ...], device_type: str) -> MeshAxis:
    """Does not communicate."""
    members, names = tuple(sorted(ranks)), _world().names
    if members not in names:
        names[members] = _name_of_group(members)
    group = Group(names[members], places_in(ranks, members))
    return MeshAxis(name, ranks, ranks.index(dist.get_rank()), group, device_type)


def _name_of_group(members: tuple[int, ...]) -> str:
    """Each group takes memory, so one that a mesh has made is used again."""
    for group in (*mesh_groups(), dist.group.WORLD):
        is_usable = dist.get_backend(group) == dist.get_backend()
        if group is not None and is_usable and tuple(dist.get_process_group_ranks(group)) == members:
            return group.group_name
    name = f"tpcompile_{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
    _world().unopened[name] = stand_in_for_group(name, members)
    return name


def lacks_its_group(axis: MeshAxis) -> bool:
    return dist.is_initialized() and axis.group.name in _world().unopened


def with_stand_ins() -> Scope:
    """Lets a compile ask about the groups that have yet to be made."""
    world = _world() if dist.is_initialized() else _World()
    members = {name: ranks for ranks, name in world.names.items()}
    return listing_groups({group: (name, members[name]) for name, group in world.unopened.items()})


def open_groups(axes: Iterable[MeshAxis]) -> None:
    """The ranks of each axis call this together."""
    for axis in filter(lacks_its_group, axes):
        open_group(axis.group.name, sorted(axis.ranks), torch.device(axis.device_type))
        del _world().unopened[axis.group.name]
