"""Partition specs and DTensor placements, checked and turned into cuts, and back."""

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


def cuts_from_spec(spec: Any, mesh: Axes, ndim: int) -> tuple[AxisShard, ...]:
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
    cuts: list[AxisShard] = []
    for dim, entry in enumerate(spec):
        for name in entry if isinstance(entry, tuple | list) else () if entry is None else (entry,):
            axis = _axis_number(name, mesh, spec)
            if any(cut.axis == axis for cut in cuts):
                raise ShardingError(
                    f"The spec {brief(spec)} uses the axis {mesh[axis].name!r} twice. "
                    "An axis splits one dimension: remove one use."
                )
            cuts.append(AxisShard(axis, dim))
    _check_ranks(cuts, mesh)
    return tuple(cuts)


def _check_ranks(cuts: list[AxisShard], mesh: Axes) -> None:
    for dim in {cut.dim for cut in cuts}:
        if excess := split_excess([len(mesh[cut.axis].ranks) for cut in cuts if cut.dim == dim]):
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


def cuts_from_placements(placements: Sequence[Placement], mesh: Axes, ndim: int) -> tuple[AxisShard, ...]:
    if len(placements) != len(mesh):
        raise ShardingError(
            f"The placements {brief(tuple(placements))} have {len(placements)} entries for a mesh of "
            f"{len(mesh)} axes. Give one per mesh axis, with Replicate() where it splits nothing."
        )
    cuts = []
    for axis, placement in enumerate(placements):
        if isinstance(placement, SPLITS):
            if not -ndim <= placement.dim < ndim:
                raise ShardingError(
                    f"{placement!r} does not fit a tensor of {ndim} dimensions. Name a dimension that it has."
                )
            cuts.append(AxisShard(axis, placement.dim % ndim, int(getattr(placement, "split_factor", 1))))
        elif not isinstance(placement, Replicate):
            raise ShardingError(f"A tensor cannot be stored as {brief(placement)}. Use Shard or Replicate.")
    _check_ranks(cuts, mesh)
    return _without_stripes(cuts, mesh)


def _without_stripes(cuts: list[AxisShard], mesh: Axes) -> tuple[AxisShard, ...]:
    """Stripes that stand for later axes mean that those cut first, as FSDP2 and `full_tensor` read them.

    Cutting the stripes themselves gives other shards at some uneven sizes, such as 9 rows on 4 x 2 ranks.
    """
    ordered: list[AxisShard] = []
    for cut in reversed(cuts):
        sizes = (len(mesh[other.axis].ranks) if other.dim == cut.dim else 1 for other in ordered)
        pieces = list(itertools.accumulate(sizes, operator.mul, initial=1))  # of the dimension, at each place
        if cut.stripes not in pieces:
            return tuple(cuts)
        ordered.insert(pieces.index(cut.stripes), cut._replace(stripes=1))
    return tuple(ordered)


def placements_from_cuts(cuts: Sequence[AxisShard], mesh: Axes) -> tuple[Placement, ...]:
    """DTensor cuts in the order of the mesh, so an axis that comes too early there cuts stripes."""
    placements: list[Placement] = [Replicate()] * len(mesh)
    for i, cut in enumerate(cuts):
        overtaken = [other for other in cuts[:i] if other.dim == cut.dim and other.axis > cut.axis]
        stripes = cut.stripes * math.prod(len(mesh[other.axis].ranks) for other in overtaken)
        placements[cut.axis] = Shard(cut.dim) if stripes == 1 else StridedShard(cut.dim, split_factor=stripes)
    return tuple(placements)


def spec_from_cuts(cuts: Sequence[AxisShard], mesh: Axes, ndim: int) -> tuple[Any, ...]:
    entries = [tuple(mesh[cut.axis].name for cut in cuts if cut.dim == dim) for dim in range(ndim)]
    return tuple(None if not names else names[0] if len(names) == 1 else names for names in entries)
