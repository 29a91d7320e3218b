"""All that tpcompile remembers about meshes and their process groups. Add a field here, not a global.

    mesh_context(mesh).writes.count += 1     # state of one DeviceMesh
    group_context(axis.group.name).votes     # state of one mesh axis
    PROCESS.figures                          # the little that outlasts both

A mesh and its slices, such as `mesh["tp"]`, share process groups, and a compiled graph knows only a group's
name. So what belongs to an axis is kept with its group.

A context is made on first use, without communication, and ends with its mesh or group. It must hold no
strong reference to either. A later `init_process_group` uses the same names, and gets new contexts.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from tpcompile.compat import process_group_named

if TYPE_CHECKING:
    import torch.distributed as dist
    from torch import Tensor
    from torch.distributed.device_mesh import DeviceMesh

    from .calibration import Measurements
    from .consistency.digest_exchange import DigestExchange
    from .mesh import MeshAxis
    from .peer.channel import Channel
    from .peer.connection import FallbackReasons, KernelMemory
    from .peer.race import Result

# An axis's device type and ranks. Not its group, since DTensor treats meshes of the same ranks as equal.
Route: TypeAlias = tuple[str, tuple[int, ...]]


@dataclass(slots=True)
class WriteCount:
    """Writes to sharded weights. Most send nothing, so only the count shows that one rank wrote alone."""

    count: int = 0


@dataclass(eq=False)
class MeshContext:
    mesh: weakref.ref[DeviceMesh]
    axes: tuple[MeshAxis, ...] = ()  # read them with `mesh.axes_of`
    has_foreign_parameters: bool = False  # other code, such as FSDP2, has made parameters on this mesh

    @functools.cached_property
    def writes(self) -> WriteCount:
        """Shared with every other mesh of the same ranks."""
        mesh = self.mesh()
        assert mesh is not None
        return PROCESS.write_counts.setdefault(frozenset(mesh.mesh.flatten().tolist()), WriteCount())


@dataclass(eq=False)
class GroupContext:
    group: weakref.ref[dist.ProcessGroup]
    digest_exchange: DigestExchange | None = None  # carries the consistency checks

    fallback_reasons: FallbackReasons | None = None  # None until the set-up of peer memory has been tried
    channel: Channel | None = None  # carries collectives between CPU ranks
    kernel_memory: KernelMemory | None = None  # carries those inside Triton kernels
    staging: Tensor | None = None  # for PyTorch's all-reduce over symmetric memory
    old_workspaces: list[Tensor] = field(default_factory=list)  # CUDA graphs may still use their addresses

    # The meshes with this first axis that have been measured, each as the names of its groups.
    calibrated: set[frozenset[str]] = field(default_factory=set)
    # The last answer of the ranks' vote on each fusion that adds collectives.
    votes: dict[str, bool] = field(default_factory=dict)
    # Which implementation was fastest, by the shapes of a collective on all ranks.
    races_by_sites: dict[Any, list[Result]] = field(default_factory=dict)
    # By graph and collective number: the width that was timed, and the results. None if a rank was absent.
    races_by_graph: dict[str, dict[int, tuple[int, list[Result]]] | None] = field(default_factory=dict)

    # Of the default group only, for `mesh.axis_through`: names by sorted ranks, and placeholders by name.
    late_group_names: dict[tuple[int, ...], str] = field(default_factory=dict)
    placeholders: dict[str, dist.ProcessGroup] = field(default_factory=dict)


@dataclass(eq=False)
class ProcessContext:
    meshes: dict[int, MeshContext] = field(default_factory=dict)  # by `id`, which is quicker than a weak key
    groups: dict[str, GroupContext] = field(default_factory=dict)  # by name
    figures: dict[frozenset[Route], Measurements] = field(default_factory=dict)  # of each calibrated mesh
    # By set of ranks. They are never dropped, since ranks collect a dead mesh at different times.
    write_counts: dict[frozenset[int], WriteCount] = field(default_factory=dict)
    rendezvous_count: int = 0  # of symmetric memory, which PyTorch counts by process too


PROCESS = ProcessContext()


def mesh_context(mesh: DeviceMesh) -> MeshContext:
    meshes, key = PROCESS.meshes, id(mesh)
    if (context := meshes.get(key)) is None:
        context = meshes[key] = MeshContext(weakref.ref(mesh, lambda _: meshes.pop(key, None)))
    return context


def group_context(name: str) -> GroupContext:
    """Of the process group that has this name now."""
    groups, group = PROCESS.groups, process_group_named(name)
    context = groups.get(name)
    if context is None or context.group() is not group:
        context = groups[name] = GroupContext(weakref.ref(group, lambda ref: _forget_group(name, ref)))
    return context


def _forget_group(name: str, group: weakref.ref[dist.ProcessGroup]) -> None:
    if (context := PROCESS.groups.get(name)) and context.group is group:
        del PROCESS.groups[name]


def writes_among(ranks: frozenset[int]) -> int:
    """The number of writes to weights that all of `ranks` should have made."""
    total = 0
    for owners, writes in PROCESS.write_counts.items():
        if ranks <= owners:
            total += writes.count
    return total
