"""Puts the ranks' shards together into the full tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tpcompile.layout import Layout
from tpcompile.runtime.exchange import COMBINE
from tpcompile.shards import Rank, identity
from tpcompile.testing.simulation import World

from .rounding import is_inexact, same, widened


class Assembled(NamedTuple):
    """A full tensor. Partial sums are added in float64.

    Each rank has rounded its own, so the rounding error is relative to `scale`, the sum of their magnitudes.
    """

    value: torch.Tensor
    scale: torch.Tensor | None = None
    holders: tuple[int, ...] = ()  # the ranks that hold some of it, as indices into `World.ranks`


def assemble(world: World, layout: Layout | None, shards: Sequence[torch.Tensor]) -> list[Assembled]:
    """The full tensor, and one more for each replica that is not bit for bit equal to an earlier one."""
    if layout is None or layout.is_replicated:
        return _distinct([Assembled(shard, None, (i,)) for i, shard in enumerate(shards)])
    groups = list(dict.fromkeys(tuple(world.peers(rank, layout.partial)) for rank in world.ranks))
    is_sum = bool(layout.partial) and layout.reduction == "sum" and is_inexact(shards[0])
    values = [widened(shard) for shard in shards] if is_sum else shards
    in_full, in_shard = zip(*(_indices_of(world, layout, rank) for rank in world.ranks), strict=True)
    shape = [world.size(size) for size in layout.shape]

    def fill(full: torch.Tensor, values: Sequence[torch.Tensor], *groups: tuple[int, ...]) -> torch.Tensor:
        for group in groups:
            for i in group:
                full[in_full[i]] = identity(layout.reduction, full.dtype)
            for i in group:
                place, value = in_full[i], values[i][in_shard[i]]
                full[place] = COMBINE[layout.reduction](full[place], value) if layout.partial else value
        return full

    first, scale = fill(values[0].new_zeros(shape), values, *reversed(groups)), None
    if is_sum:
        sizes = [value.abs() for value in values]
        scale = fill(sizes[0].new_zeros(shape), sizes, *reversed(groups))
    if all(axis in layout.partial or layout.is_disjoint_along(axis) for axis in world.axes):
        return [Assembled(first, scale, tuple(range(len(shards))))]
    return _distinct([Assembled(fill(first.clone(), values, group), scale, group) for group in groups])


def holders_of(world: World, layout: Layout | None, full: Assembled, elements: torch.Tensor) -> list[int]:
    """The holders of `full` that own any of the elements in the mask `elements`."""
    if layout is None or not layout.splits:
        return sorted(full.holders)
    return sorted(i for i in full.holders if elements[_indices_of(world, layout, world.ranks[i])[0]].any())


def _distinct(copies: list[Assembled]) -> list[Assembled]:
    found: list[Assembled] = []
    for full in copies:
        for i, other in enumerate(found):
            if same(full.value, other.value):
                found[i] = other._replace(holders=other.holders + full.holders)
                break
        else:
            found.append(full)
    return found


def _indices_of(world: World, layout: Layout, rank: Rank) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Indices of the same elements in the full tensor and in the rank's shard. Padding is in neither."""
    indices = [world.indices(layout, dim, rank) for dim in range(len(layout.shape))]
    return _box([x[x >= 0] for x in indices]), _box([(x >= 0).nonzero()[:, 0] for x in indices])


def _box(indices: list[torch.Tensor]) -> tuple[Any, ...]:
    """Slices if the indices are contiguous, since those are far quicker."""
    if all(len(x) and x[-1] - x[0] == len(x) - 1 for x in indices):
        return tuple(slice(int(x[0]), int(x[-1]) + 1) for x in indices)
    return torch.meshgrid(*indices, indexing="ij")
