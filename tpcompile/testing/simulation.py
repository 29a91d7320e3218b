"""A mesh in one process. It works out ownership element by element, independently of the code under test."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tpcompile.layout import Axis, Layout, Size, coordinates
from tpcompile.runtime.exchange import COMBINE
from tpcompile.shards import Rank

_PARTS = (torch.real, torch.imag)  # taken apart, as on the wire: adding a complex infinity gives NaN


class World:
    def __init__(self, axes: Iterable[Axis], lengths: Mapping[Any, int] | None = None) -> None:
        self.axes, self.lengths = tuple(axes), lengths or {}
        self.size = functools.cache(self._size)
        self.ranks = [Rank(place, self.size) for place in coordinates(self.axes)]
        self._numbers = functools.lru_cache(maxsize=1024)(self._numbers_by_rank)

    def _size(self, size: Size) -> int:
        return size if isinstance(size, int) else int(size.subs(self.lengths))

    def indices(self, layout: Layout, dim: int, rank: Rank) -> torch.Tensor:
        """The global index at each local position of `dim`, with -1 for padding."""
        index = torch.arange(self.size(layout.shape[dim])).view(1, -1)
        for split in (split for split in layout.splits if split.dim == dim):
            digit = split.digit
            values = digit.extent if digit.length is None else self.size(digit.length)
            rows = 1 if digit.length is None else max(2, -(-values // digit.extent))
            block = self.size(digit.block)
            index = index.reshape(index.numel() // (values * block), values, block)
            index = torch.nn.functional.pad(index, (0, 0, 0, rows * digit.extent - values), value=-1)
            index = index[:, [i for a, b in split.owned(rank.coordinate) for i in range(a * rows, b * rows)]]
        return index.flatten()

    def element_numbers(self, layout: Layout, rank: Rank) -> torch.Tensor:
        """The flat global position of each local element, with -1 for padding."""
        numbers, real = torch.tensor(0), torch.tensor(True)
        for dim, size in enumerate(layout.shape):
            index = self.indices(layout, dim, rank)
            numbers = numbers[..., None] * self.size(size) + index
            real = real[..., None] & (index >= 0)
        return torch.where(real, numbers, -1)

    def _numbers_by_rank(self, layout: Layout) -> list[torch.Tensor]:
        return [self.element_numbers(layout, rank) for rank in self.ranks]

    def distribute(self, full: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
        """Each rank's shard. Partial results are random, and padding is poisoned."""
        if full.is_complex():
            parts = (self.distribute(part(full), layout) for part in _PARTS)
            return list(map(torch.complex, *parts))
        poison = torch.tensor([float("nan") if full.is_floating_point() else 99]).to(full.dtype)
        partials = {place: torch.cat([x, poison]) for place, x in self._partials(full.flatten(), layout)}
        return [
            partials[tuple(rank.coordinate[axis] for axis in layout.partial)][numbers]
            for rank, numbers in zip(self.ranks, self._numbers(layout), strict=True)
        ]

    def _partials(self, flat: torch.Tensor, layout: Layout) -> Iterable[tuple[tuple[int, ...], torch.Tensor]]:
        """For each place on the partial axes. One owner of each element cancels the others' noise."""
        places = list(coordinates(layout.partial))
        if len(places) == 1:
            return [(tuple(places[0].values()), flat)]
        owned = torch.ones(len(places), len(flat), dtype=torch.bool)
        if shared := tuple(s for s in layout.splits if set(s.axes) & set(layout.partial)):
            for row, place in zip(owned, places, strict=True):
                rank = Rank(dict.fromkeys(self.axes, 0) | place)
                numbers = self.element_numbers(Layout(layout.shape, shared), rank)
                row.copy_(torch.isin(torch.arange(len(flat)), numbers))
        keeps = (owned * (1 + torch.rand(owned.shape))).argmax(0) == torch.arange(len(places))[:, None]
        noise = torch.randint(0, 9, owned.shape).to(flat.dtype)
        if layout.reduction != "sum":
            assert flat.is_floating_point()
            partials = torch.where(keeps, flat, flat - noise if layout.reduction == "max" else flat + noise)
        elif flat.dtype == torch.bool:
            partials = flat & (keeps | noise)
        elif flat.is_floating_point() and flat.dtype != torch.float64:
            partials = _exact_partials(flat, owned)
        else:
            partials = torch.where(keeps, flat - (noise * (owned & ~keeps)).sum(0, dtype=flat.dtype), noise)
        return zip((tuple(place.values()) for place in places), partials, strict=True)

    def assert_holds(
        self, shards: list[torch.Tensor], layout: Layout, full: torch.Tensor, **tolerance: Any
    ) -> None:
        """Every rank has the right shape, and every element that it owns has the right value."""
        if full.is_complex() and all(shard.is_complex() for shard in shards):
            for part in _PARTS:
                self.assert_holds(list(map(part, shards)), layout, part(full), **tolerance)
            return
        numbers, size = self._numbers(layout), full.numel()
        # Each rank's elements in their global places, with a spare place for the padding.
        placed = torch.zeros(len(shards), size + 1, dtype=full.dtype)
        held = torch.zeros(placed.shape, dtype=torch.bool)
        for i, (rank, shard, mine) in enumerate(zip(self.ranks, shards, numbers, strict=True)):
            assert list(shard.shape) == list(mine.shape) == rank.shape(layout), f"a shard is {shard.shape}"
            assert shard.dtype == full.dtype, f"a shard is {shard.dtype}, not {full.dtype}"
            placed[i][mine], held[i][mine] = shard, True
        placed, held = placed[:, :size], held[:, :size]
        assert held.any(0).all(), "no rank holds some of the elements"
        total, seen = placed, torch.zeros_like(held)
        for peers in zip(*(self.peers(rank, layout.partial) for rank in self.ranks), strict=True):
            partial, has = placed[list(peers)], held[list(peers)]
            combined = torch.where(seen, COMBINE[layout.reduction](total, partial), partial)
            total, seen = torch.where(has, combined, total), seen | has
        got, want = total[held], full.flatten().expand_as(held)[held]
        if not torch.equal(got, want):
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)

    def peers(self, rank: Rank, axes: Iterable[Axis]) -> list[int]:
        places = [r.coordinate for r in self.ranks]
        return [places.index({**rank.coordinate, **place}) for place in coordinates(axes)]


def _exact_partials(flat: torch.Tensor, owned: torch.Tensor) -> torch.Tensor:
    """Noise would round in a narrow type. So one owner holds twice the value, and the next minus it."""
    order, x = owned.cumsum(0) * owned, flat.double()
    lent = torch.where((owned.sum(0) > 1) & (x.abs() < torch.finfo(flat.dtype).max / 4), x, 0)
    return torch.where(order == 1, x + lent, torch.where(order == 2, -lent, 0)).to(flat.dtype)
