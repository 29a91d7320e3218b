"""Partition specs and DTensor placements, checked and turned into tuples of `AxisShard`, and back."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch.distributed.tensor import Placement, Replicate, Shard

from tpcompile.compat import StridedShard
from tpcompile.compat.placements import in_sections, sections_of
from tpcompile.errors import ShardingError, brief, suggestion
from tpcompile.layout.sections import are_chunks, length_of, parse_sections, sections_text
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


def shards_from_entry(spec: Sequence[Any], mesh: Axes, shape: Sequence[int]) -> tuple[AxisShard, ...]:
    """In a plan's spec, the first axis of a dimension may name its sections, as in `tp/2x32+2x16+2x16`."""
    plain, found, names = list(spec), {}, [axis.name for axis in mesh]
    for dim, entry in enumerate(spec[: len(shape)]):
        first, *others = entry if isinstance(entry, tuple | list) and entry else (entry,)
        name, _, text = first.rpartition("/") if isinstance(first, str) else ("", "", "")
        if name in names and first not in names:
            if not (sections := parse_sections(text)) or length_of(sections) != shape[dim]:
                raise ShardingError(
                    f"{brief(text)} are not sections of {shape[dim]} indices. Write units x size for each, "
                    f"as in {name}/2x32+2x16, or just {name}."
                )
            plain[dim], found[names.index(name)] = (name, *others), sections
    sharding = shards_from_spec(plain if found else spec, mesh, len(shape))
    return tuple(shard._replace(sections=found.get(shard.axis, ())) for shard in sharding)


def simplified(shard: AxisShard, ranks: int) -> AxisShard:
    """Without sections, if a plain `Shard` gives each rank the same."""
    return shard._replace(sections=()) if shard.sections and are_chunks(shard.sections, ranks) else shard


def without_sections(sharding: Sequence[AxisShard]) -> tuple[AxisShard, ...]:
    return tuple(shard._replace(sections=()) for shard in sharding)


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
            stripes, sections = int(getattr(placement, "split_factor", 1)), sections_of(placement)
            sharding.append(AxisShard(axis, placement.dim % ndim, max(stripes, 1), sections=sections))
        elif not isinstance(placement, Replicate):
            raise ShardingError(f"A tensor cannot be stored as {brief(placement)}. Use Shard or Replicate.")
    _check_ranks(sharding, mesh)
    return _without_stripes([_after_sections(shard, sharding, mesh) for shard in sharding], mesh)


def _after_sections(shard: AxisShard, sharding: list[AxisShard], mesh: Axes) -> AxisShard:
    """Sections are always split first. FSDP2 in torch 2.11 does so too, but gives its own axis no stripes."""
    later = (x for x in sharding if x.sections and x.dim == shard.dim and x.axis > shard.axis)
    return shard._replace(stripes=max([shard.stripes, *(len(mesh[x.axis].ranks) for x in later)]))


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
        if shard.sections:
            placements[shard.axis] = in_sections(shard.dim, shard.sections)
        elif stripes == 1:
            placements[shard.axis] = Shard(shard.dim)
        else:
            placements[shard.axis] = StridedShard(shard.dim, split_factor=stripes)
    return tuple(placements)


def spec_from_shards(sharding: Sequence[AxisShard], mesh: Axes, ndim: int) -> tuple[Any, ...]:
    def name(shard: AxisShard) -> str:
        return mesh[shard.axis].name + f"/{sections_text(shard.sections)}" * bool(shard.sections)

    entries = [tuple(name(shard) for shard in sharding if shard.dim == dim) for dim in range(ndim)]
    return tuple(None if not names else names[0] if len(names) == 1 else names for names in entries)
