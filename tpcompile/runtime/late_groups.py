"""Mesh axes that are given as a list of ranks, with no DeviceMesh, as the XLA-style op gives them.

Making a process group waits for its ranks, and one rank may compile alone. So a graph is compiled against a
placeholder with the group's name, and the group is made when the graph first runs.
"""

import contextlib
import hashlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

from tpcompile.compat.late_groups import mesh_groups, open_group, placeholder_group
from tpcompile.compat.patches import Scope, listing_groups

from .collectives import Group, indices_in
from .context import GroupContext, group_context
from .mesh import MeshAxis


def _world() -> GroupContext:
    assert dist.group.WORLD is not None
    return group_context(dist.group.WORLD.group_name)


def axis_through(name: str, ranks: tuple[int, ...], device_type: str) -> MeshAxis:
    """Does not communicate."""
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


def with_stand_ins() -> Scope:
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
