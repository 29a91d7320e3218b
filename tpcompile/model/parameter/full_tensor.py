"""Between a DTensor and its full tensor, outside compiled code."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from tpcompile.api.specs import shards_from_placements
from tpcompile.compat import process_group_named
from tpcompile.compat.dtensors import local_tensor, new_spec, shard_of, spec_of
from tpcompile.compat.placements import distribute_sections_with, has_sections, sections_of
from tpcompile.errors import ShardingError
from tpcompile.layout.sections import length_of
from tpcompile.runtime.annotation import Annotation, text_of
from tpcompile.runtime.boundary import check_outside_graphs, from_shards, to_shards
from tpcompile.runtime.consistency.compare import digest_exchanges_along
from tpcompile.runtime.consistency.facts import tensor_text
from tpcompile.runtime.consistency.fingerprints import checksum
from tpcompile.runtime.mesh import MeshAxis, axes_of

from .base import shard_for_ops, wrap


def is_split(t: DTensor) -> bool:
    return not all(placement.is_replicate() for placement in spec_of(t).placements)


def splitting_axes(t: DTensor) -> list[MeshAxis]:
    return [
        axis for axis, p in zip(axes_of(t.device_mesh), t.placements, strict=True) if not p.is_replicate()
    ]


def owner_of(t: DTensor) -> int | None:
    """The rank whose shard `t` holds. One that was pickled remembers its rank's place in the mesh."""
    place = t.device_mesh.get_coordinate()
    return None if place is None else int(t.device_mesh.mesh[tuple(place)])


def refuse_anothers_shard(t: DTensor, name: str = "A tensor") -> None:
    if is_split(t) and (owner := owner_of(t)) not in (None, dist.get_rank()):
        raise ShardingError(
            f"{name} is the shard that rank {owner} saved, and this is rank {dist.get_rank()}. Load each "
            "rank's own file, or save with torch.distributed.checkpoint, which loads on any mesh."
        )


def full_tensor_of(t: DTensor) -> torch.Tensor:
    """A copy if `t` is split, and else its own memory. Gradients flow back to `t`."""
    if type(t) is DTensor:
        refuse_anothers_shard(t)
        if any(placement.is_partial() for placement in t.placements):
            return t.full_tensor()
    local = shard_for_ops(t)
    if not is_split(t):
        return local
    sent = local if local.is_meta else local.to(t.device_mesh.device_type)
    return from_shards(sent, text_of(annotation_like(t))).to(local.device)


@torch.no_grad()
def gathered(t: torch.Tensor) -> torch.Tensor:
    return full_tensor_of(t) if isinstance(t, DTensor) else t


def full_copy(t: Any) -> torch.Tensor:
    """Detached, and with memory of its own."""
    return (gathered(t) if has_sections(t.placements) else t.detach().full_tensor()).detach().clone()


def copy_own_shard(target: torch.Tensor, full: torch.Tensor) -> None:
    """Writes this rank's part of `full` to `target`. Nothing is sent."""
    part = to_shards(full.detach(), text_of(annotation_like(target))) if isinstance(target, DTensor) else full
    shard_of(target).detach().copy_(part)


def split_as(full: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Any:
    """`full` is the same on all ranks, so nothing is sent."""
    if has_sections(placements):
        distribute_sections_with(_from_full)
        placements = [_fitted(placement, full.shape) for placement in placements]
    annotation = _annotation(full.shape, mesh, placements)
    local = to_shards(full, text_of(annotation)) if annotation.shards else full
    stride = torch.empty(full.shape, device="meta").stride() if annotation.shards else full.stride()
    return wrap(local, new_spec(mesh, placements, full.shape, stride, full.dtype))


def _fitted(placement: Any, shape: Sequence[int]) -> Placement:
    """Sections mean nothing to a weight that has been resized."""
    sections = sections_of(placement)
    return Shard(placement.dim) if sections and length_of(sections) != shape[placement.dim] else placement


def _from_full(full: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Any:
    return split_as(
        from_first_rank(full if full.is_meta else full.to(mesh.device_type), mesh), mesh, placements
    )


def laid_out_as(value: torch.Tensor, like: DTensor) -> Any:
    """`value` with the mesh and placements of `like`. A plain one takes the first rank's values."""
    mesh, placements = like.device_mesh, like.placements
    if not isinstance(value, DTensor):
        return split_as(from_first_rank(value, mesh), mesh, placements)
    if type(value) is DTensor:
        refuse_anothers_shard(value)
    if value.placements == placements and value.device_mesh.mesh.tolist() == mesh.mesh.tolist():
        spec = new_spec(mesh, placements, value.shape, value.stride(), value.dtype)
        if value.shape == like.shape and local_tensor(value).shape != local_tensor(like).shape:
            raise ShardingError(
                f"A DTensor of the shape {list(value.shape)} has other shards than the parameter, as "
                "distribute_tensor makes at some uneven sizes. Pass the full tensor, or use tpcompile.shard."
            )
        return wrap(local_tensor(value).detach(), spec)
    return split_as(full_copy(value), mesh, placements)


def annotation_like(t: DTensor) -> Annotation:
    return _annotation(t.shape, t.device_mesh, t.placements)


def _annotation(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Annotation:
    axes = axes_of(mesh)
    sharding = shards_from_placements(placements, axes, len(shape))
    return Annotation(axes, sharding, tuple(sorted({(shard.dim, shape[shard.dim]) for shard in sharding})))


def from_first_rank(t: torch.Tensor, axes: DeviceMesh | Sequence[MeshAxis]) -> torch.Tensor:
    """The first rank's `t`, detached. It is sent only where the ranks differ, and `t` stays as it is."""
    t, axes = t.detach(), axes_of(axes) if isinstance(axes, DeviceMesh) else axes
    if t.is_meta:
        return t
    with check_outside_graphs(axes, f"a write of {tensor_text(t.dtype, t.ndim)}", t.shape):
        for axis in axes:
            if any(exchange.compare(checksum(t)) for exchange in digest_exchanges_along([axis])):
                sent = t.to(axis.device_type, copy=True, memory_format=torch.contiguous_format)
                group = process_group_named(axis.group.name)
                dist.broadcast(sent.view(-1).view(torch.uint8), axis.ranks[0], group)
                t = torch.empty_like(t).copy_(sent)
    return t


def on_any_rank(flags: list[bool], mesh: DeviceMesh) -> list[bool]:
    votes = torch.tensor(flags, dtype=torch.int32, device=mesh.device_type)
    for number in range(mesh.ndim):
        dist.all_reduce(votes, group=mesh.get_group(number))
    return votes.bool().tolist()


def widest_mesh(tensors: Iterable[torch.Tensor]) -> DeviceMesh | None:
    meshes = (t.device_mesh for t in tensors if isinstance(t, DTensor))
    return max(meshes, key=lambda mesh: mesh.size(), default=None)
