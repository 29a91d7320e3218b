"""Tensor operations on one rank's shard, shared by the rules and the exchanges.

They are plain torch code: run on real tensors they compute, and run on fake ones they are recorded.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .layout import Coordinate, Digit, Layout, Reduction, Size
from .layout import ranges as sets
from .layout.ranges import Ranges
from .layout.sizes import plain


@dataclass(frozen=True)
class Rank:
    """One rank's coordinate in the mesh, and the value that each symbolic size has."""

    coordinate: Coordinate
    size: Callable[[Size], Any] = int

    def sizes(self, sizes: Sequence[Size]) -> list[Any]:
        return [self.size(size) for size in sizes]

    def shape(self, layout: Layout) -> list[Any]:
        return self.sizes(layout.local_shape(self.coordinate))


def identity(reduction: Reduction, dtype: torch.dtype) -> bool | int | float:
    """The value that leaves a reduction unchanged."""
    if dtype == torch.bool:
        return reduction == "min"
    if reduction == "sum":
        return 0
    if dtype.is_floating_point:
        return float("inf") if reduction == "min" else float("-inf")
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def join(parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def take(x: torch.Tensor, dim: int, ranges: Ranges) -> torch.Tensor:
    return join([x.narrow(dim, start, stop - start) for start, stop in ranges or ((0, 0),)], dim)


def pad_end(x: torch.Tensor, dim: int, amount: Any) -> torch.Tensor:
    if isinstance(amount, int) and amount == 0:
        return x
    # A dynamic amount may be 0. The result then has the strides of `x`, and is traced as contiguous.
    x = x if isinstance(amount, int) else x.contiguous()
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [0, amount])


def spans_of(layout: Layout, dim: int, rank: Rank) -> list[Any]:
    """This rank's indices of `dim`, as `[start, stop, start, stop, ...]`. Padding lies past the end."""
    splits, size = [split for split in layout.splits if split.dim == dim], layout.shape[dim]
    if not splits:
        return rank.sizes([0, size])
    if not isinstance(size, int):
        (split,) = splits
        slots = (edge for pair in split.owned(rank.coordinate) for edge in pair)
        return rank.sizes([plain(slot * split.digit.block * split.digit.slot_rows) for slot in slots])
    owned = (split.digit.translate(split.owned(rank.coordinate), Digit(1, size)) for split in splits)
    return [edge for pair in functools.reduce(sets.intersect, owned, sets.whole(size)) for edge in pair]


def global_indices(layout: Layout, dim: int, rank: Rank, device: torch.device) -> torch.Tensor:
    """For each local index of `dim`, its global one. Padding gets an index that belongs elsewhere."""
    return _digits(layout, dim, rank, device)[0]


def real_rows(layout: Layout, dim: int, rank: Rank, device: torch.device) -> torch.Tensor | None:
    """Which local indices of `dim` are not padding, or None if it has none."""
    return _digits(layout, dim, rank, device)[1]


def _digits(
    layout: Layout, dim: int, rank: Rank, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Maps local indices to global ones, a split at a time. Also returns which are not padding.

    Take [batch, length] = [2, 4], flattened, of which a rank owns positions 2 and 3 of each sequence. Its
    local index 3 is sequence 3 // 2 = 1 and position 2 + 3 % 2 = 3, and so global index 1 * 4 + 3 = 7.
    """
    index = torch.arange(rank.shape(layout)[dim], device=device)
    real = None
    # Innermost first: once a digit is global again, the next one's block is its true stride.
    for split in (split for split in reversed(layout.splits) if split.dim == dim):
        digit, owned = split.digit, split.owned(rank.coordinate)
        if not owned:
            break
        block, rows = rank.size(digit.block), rank.size(digit.slot_rows)
        held = sum(stop - start for start, stop in owned) * rows
        local = index // block % held
        value, offset = local, 0
        for start, stop in owned:
            shifted = local + (start - offset) * rows
            value = torch.where(local >= offset * rows, shifted, value) if offset else shifted
            offset += stop - start
        if digit.length is not None:
            inside = value < rank.size(digit.length)
            real = inside if real is None else real & inside
        index = index // (block * held) * rank.size(digit.period) + value * block + index % block
    return index, real


def local_indices(
    index: torch.Tensor, layout: Layout, dim: int, rank: Rank
) -> tuple[torch.Tensor, torch.Tensor]:
    """Global indices of `dim` as local ones, 0 where this rank does not own them, and which it owns."""
    mine = torch.ones_like(index, dtype=torch.bool)
    for split in (split for split in layout.splits if split.dim == dim):
        digit = split.digit
        block, rows, period = rank.sizes([digit.block, digit.slot_rows, digit.period])
        is_full_index = digit.block == 1 and digit.period == layout.shape[dim]
        value = index if is_full_index else index % period // block
        local, owned, offset = torch.zeros_like(index), torch.zeros_like(mine), 0
        for start, stop in split.owned(rank.coordinate):
            inside = (value >= start * rows) & (value < stop * rows)
            local = torch.where(inside, value + (offset - start) * rows, local)
            owned = owned | inside
            offset += stop - start
        index = (
            local if is_full_index else (index // period * (offset * rows) + local) * block + index % block
        )
        mine = mine & owned
    return torch.where(mine, index, 0), mine
