"""Puts the ranks' shards together into the tensor that they stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tpcompile.layout import Layout
from tpcompile.runtime.exchange import COMBINE
from tpcompile.shards import Rank, identity
from tpcompile.testing.simulation import World

from .rounding import is_inexact, same, widened


class Whole(NamedTuple):
    """Terms of a sum are added in float64. They were rounded one by one, so `scale` adds up their sizes."""

    value: torch.Tensor
    scale: torch.Tensor | None = None
    holders: tuple[int, ...] = ()  # the places in the world of the ranks that hold some of it


def assemble(world: World, layout: Layout | None, shards: Sequence[torch.Tensor]) -> list[Whole]:
    """One whole, and a further one for each copy that is not exactly the first's."""
    if layout is None or layout.is_replicated:
        return _distinct([Whole(shard, None, (i,)) for i, shard in enumerate(shards)])
    groups = list(dict.fromkeys(tuple(world.peers(rank, layout.partial)) for rank in world.ranks))
    is_sum = bool(layout.partial) and layout.reduction == "sum" and is_inexact(shards[0])
    terms = [widened(shard) for shard in shards] if is_sum else shards
    windows = [_window(world, layout, rank) for rank in world.ranks]
    shape = [world.size(size) for size in layout.shape]

    def lay(whole: torch.Tensor, terms: Sequence[torch.Tensor], *groups: tuple[int, ...]) -> torch.Tensor:
        for group in groups:
            for i in group:
                whole[windows[i].whole] = identity(layout.reduction, whole.dtype)
            for i in group:
                place, term = windows[i].whole, terms[i][windows[i].local]
                whole[place] = COMBINE[layout.reduction](whole[place], term) if layout.partial else term
        return whole

    first, scale = lay(terms[0].new_zeros(shape), terms, *reversed(groups)), None
    if is_sum:
        sizes = [term.abs() for term in terms]
        scale = lay(sizes[0].new_zeros(shape), sizes, *reversed(groups))
    if all(axis in layout.partial or layout.is_disjoint_along(axis) for axis in world.axes):
        return [Whole(first, scale, tuple(range(len(shards))))]
    return _distinct([Whole(lay(first.clone(), terms, group), scale, group) for group in groups])


def holders_of(world: World, layout: Layout | None, whole: Whole, elements: torch.Tensor) -> list[int]:
    """Those of the whole's holders that own any of the `elements`, which is a mask."""
    if layout is None or not layout.splits:
        return sorted(whole.holders)
    return sorted(i for i in whole.holders if elements[_window(world, layout, world.ranks[i]).whole].any())


def _distinct(wholes: list[Whole]) -> list[Whole]:
    found: list[Whole] = []
    for whole in wholes:
        for i, other in enumerate(found):
            if same(whole.value, other.value):
                found[i] = other._replace(holders=other.holders + whole.holders)
                break
        else:
            found.append(whole)
    return found


class _Window(NamedTuple):
    """Indices of the same elements in the whole and in a shard. Padding is in neither."""

    whole: tuple[Any, ...]
    local: tuple[Any, ...]


def _window(world: World, layout: Layout, rank: Rank) -> _Window:
    indices = [world.indices(layout, dim, rank) for dim in range(len(layout.shape))]
    return _Window(_box([x[x >= 0] for x in indices]), _box([(x >= 0).nonzero()[:, 0] for x in indices]))


def _box(indices: list[torch.Tensor]) -> tuple[Any, ...]:
    """Slices where they will do, which are far quicker."""
    if all(len(x) and x[-1] - x[0] == len(x) - 1 for x in indices):
        return tuple(slice(int(x[0]), int(x[-1]) + 1) for x in indices)
    return torch.meshgrid(*indices, indexing="ij")
