"""Partition specs and DTensor placements, checked and turned into tuples of `AxisShard`, and back."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch.distributed.tensor import Placement, Replicate, Shard

from tpcompile.compat import StridedShard
from tpcompile.errors import ShardingError, brief, suggestion
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import MeshAxis

from .limits import split_excess

Spec: TypeAlias = Sequence[str | int | Sequence[str | int] | None]
Axes: TypeAlias = tuple[MeshAxis, ...]
SPLITS = (Shard, StridedShard)


def shards_from_spec(spec: Any, mesh: Axes, ndim: int) -> tuple[AxisShard, ...]:
    if not isinstance(spec, tuple | list):
        raise ShardingError(
            f"The spec {brief(spec)} is not a tuple. "
            f"Give one entry per dimension, such as ({mesh[-1].name!r}, None)."
        )
    if len(spec) != ndim:
        raise ShardingError(
            f"The spec {brief(spec)} has {len(spec)} entries for a tensor of {ndim} dimensions. "
            "Give one entry per dimension, with None where it is not split."
        )
    sharding: list[AxisShard] = []
    for dim, entry in enumerate(spec):
        for name in entry if isinstance(entry, tuple | list) else () if entry is None else (entry,):
            axis = _axis_number(name, mesh, spec)
            if any(shard.axis == axis for shard in sharding):
                raise ShardingError(
                    f"The spec {brief(spec)} uses the axis {mesh[axis].name!r} twice. "
                    "An axis splits one dimension: remove one use."
                )
            sharding.append(AxisShard(axis, dim))
    _check_ranks(sharding, mesh)
    return tuple(sharding)


def _check_ranks(sharding: list[AxisShard], mesh: Axes) -> None:
    for dim in {shard.dim for shard in sharding}:
        if excess := split_excess([len(mesh[shard.axis].ranks) for shard in sharding if shard.dim == dim]):
            raise ShardingError(f"Dimension {dim} {excess}.")


def _axis_number(name: Any, mesh: Axes, spec: Any) -> int:
    names = [axis.name for axis in mesh]
    if isinstance(name, str) and name in names:
        return names.index(name)
    if type(name) is int and 0 <= name < len(mesh):
        return name
    raise ShardingError(
        f"The spec {brief(spec)} names the axis {brief(name)}, which the mesh lacks. "
        f"{suggestion(name, names)}"
    )


def shards_from_placements(placements: Sequence[Placement], mesh: Axes, ndim: int) -> tuple[AxisShard, ...]:
    if len(placements) != len(mesh):
        raise ShardingError(
            f"The placements {brief(tuple(placements))} have {len(placements)} entries for a mesh of "
            f"{len(mesh)} axes. Give one per mesh axis, with Replicate() where it splits nothing."
        )
    sharding = []
    for axis, placement in enumerate(placements):
        if isinstance(placement, SPLITS):
            if not -ndim <= placement.dim < ndim:
                raise ShardingError(
                    f"{placement!r} does not fit a tensor of {ndim} dimensions. Name a dimension that it has."
                )
            sharding.append(AxisShard(axis, placement.dim % ndim, int(getattr(placement, "split_factor", 1))))
        elif not isinstance(placement, Replicate):
            raise ShardingError(f"A tensor cannot be stored as {brief(placement)}. Use Shard or Replicate.")
    _check_ranks(sharding, mesh)
    return _without_stripes(sharding, mesh)


def _without_stripes(sharding: list[AxisShard], mesh: Axes) -> tuple[AxisShard, ...]:
    """Reads a `_StridedShard` as FSDP2 and `full_tensor` do: later mesh axes shard the dimension first.

    On a 4 x 2 mesh, `[_StridedShard(0, split_factor=2), Shard(0)]` becomes axis 1 and then axis 0, both
    without stripes. Sharding two stripes would give other shards at some uneven sizes, such as 9 rows.
    """
    ordered: list[AxisShard] = []
    for shard in reversed(sharding):
        sizes = (len(mesh[other.axis].ranks) if other.dim == shard.dim else 1 for other in ordered)
        pieces = list(itertools.accumulate(sizes, operator.mul, initial=1))  # before each position
        if shard.stripes not in pieces:
            return tuple(sharding)
        ordered.insert(pieces.index(shard.stripes), shard._replace(stripes=1))
    return tuple(ordered)


def placements_from_shards(sharding: Sequence[AxisShard], mesh: Axes) -> tuple[Placement, ...]:
    """DTensor shards in the order of the mesh, so an axis that is too early there needs a `_StridedShard`."""
    placements: list[Placement] = [Replicate()] * len(mesh)
    for i, shard in enumerate(sharding):
        overtaken = [other for other in sharding[:i] if other.dim == shard.dim and other.axis > shard.axis]
        stripes = shard.stripes * math.prod(len(mesh[other.axis].ranks) for other in overtaken)
        placements[shard.axis] = (
            Shard(shard.dim) if stripes == 1 else StridedShard(shard.dim, split_factor=stripes)
        )
    return tuple(placements)


def spec_from_shards(sharding: Sequence[AxisShard], mesh: Axes, ndim: int) -> tuple[Any, ...]:
    entries = [tuple(mesh[shard.axis].name for shard in sharding if shard.dim == dim) for dim in range(ndim)]
    return tuple(None if not names else names[0] if len(names) == 1 else names for names in entries)
