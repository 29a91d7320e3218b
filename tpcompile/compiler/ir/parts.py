"""How tokens are cut into parts: each part's layout, and taking and joining parts on one rank.

A part is a tensor of its own with fewer tokens. Where the mesh splits the tokens, a part has a piece of every
rank's share, so taking and joining never communicate. The parts of a dynamic length are equally long, and
filled up with repeated rows that joining drops.

With 8 tokens split over 2 ranks as 0-3 and 4-7, part 0 of 2 has tokens 0, 1, 4, 5, and part 1 has 2, 3, 6, 7.
Each part is again split evenly, so its collective is an ordinary one of half the size.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from tpcompile.layout import Digit, Inexpressible, Layout, Size, Split
from tpcompile.layout import ranges as sets
from tpcompile.layout.sizes import SlotRows, divide, exact, nominal, plain, same
from tpcompile.shards import Rank, join, take

Span = tuple[int, int]


class TokenIndex(NamedTuple):
    """The token of an element is `index // block % tokens`, where `index` runs along `dim`.

    In `[batch * length, width]`, the batch is `TokenIndex(0, length)` and the position is `TokenIndex(0, 1)`.
    """

    dim: int
    block: Size


@lru_cache(maxsize=8192)
def sort_splits(layout: Layout, place: TokenIndex, tokens: Size) -> Layout:
    """The layout of `place.dim` as `[outer, tokens, inner]`. Raises `Inexpressible` if there is none."""
    period, splits = plain(place.block * tokens), []
    for split in (split for split in layout.splits if split.dim == place.dim):
        block = split.digit.block
        if divide(place.block, split.digit.period) is not None:
            splits.append(split.moved(2, block))
        elif (outer := divide(block, period)) is not None:
            splits.append(split.moved(0, outer))
        elif same(split.digit.period, period) and (inner := divide(block, place.block)) is not None:
            splits.append(split.moved(1, inner))
        else:
            raise Inexpressible
    if sum(split.dim == 1 for split in splits) > 1:
        raise Inexpressible
    return Layout((exact(layout.shape[place.dim], period), tokens, place.block), tuple(splits))


def owners_of(layout: Layout, place: TokenIndex, tokens: Size) -> Split | None:
    """How the mesh splits the tokens."""
    return next((split for split in sort_splits(layout, place, tokens).splits if split.dim == 1), None)


@dataclass(frozen=True)
class Tokens:
    """`count` tokens, which in each tensor are either replicated or split as `owners` says."""

    count: Size
    owners: Split | None

    @property
    def is_dynamic(self) -> bool:
        return not isinstance(self.count, int)

    @cached_property
    def shares(self) -> list[Span]:
        owned = self.owners.onto(Digit(1, self.count)).ranges if self.owners else [sets.whole(self.count)]
        return sorted({span for ranges in owned for span in ranges})

    @cached_property
    def most_parts(self) -> int:
        if self.is_dynamic:
            if not self.owners:
                return nominal(self.count)
            has_one_slot_each = all(sets.count(owned) == 1 for owned in self.owners.ranges)
            return nominal(self.count) if self.owners.digit.length is not None and has_one_slot_each else 1
        edges = [0, *(edge for span in self.shares for edge in span), self.count]
        is_tiling = edges[::2] == edges[1::2] and not (self.owners and max(map(len, self.owners.ranges)) > 1)
        return max(stop - start for start, stop in self.shares) if is_tiling else 1

    def admits(self, layout: Layout, place: TokenIndex) -> bool:
        try:
            return owners_of(layout, place, self.count) in (None, self.owners)
        except Inexpressible:
            return False


@dataclass(frozen=True)
class TokenChunks:
    """One tensor's tokens in `parts` parts."""

    place: TokenIndex
    tokens: Tokens
    parts: int

    @property
    def _slots(self) -> int:
        return self.tokens.owners.digit.extent if self.tokens.owners else 1

    @property
    def _slot_rows(self) -> Size:
        return self.tokens.owners.digit.slot_rows if self.tokens.owners else self.tokens.count

    @property
    def _part_rows(self) -> Size:
        return SlotRows(self._slot_rows, self.parts)

    def _pieces(self, part: int, shares: Sequence[Span] | None = None) -> list[Span]:
        shares = self.tokens.shares if shares is None else shares
        return [(self._edge(share, part), self._edge(share, part + 1)) for share in shares]

    def _edge(self, share: Span, part: int) -> int:
        start, stop = share
        return start - (start - stop) * part // self.parts

    def length(self, part: int) -> Size:
        if self.tokens.is_dynamic:
            return self._slots * self._part_rows
        return sets.count(tuple(self._pieces(part)))

    @cached_property
    def fractions(self) -> list[float]:
        """Of the tokens, in each part."""
        return [nominal(self.length(part)) / nominal(self.tokens.count) for part in range(self.parts)]

    @lru_cache(maxsize=8192)  # noqa: B019 (instances are small values)
    def layout(self, full: Layout, part: int) -> Layout:
        (dim, block), length = self.place, self.length(part)
        framed = sort_splits(full, self.place, self.tokens.count)
        shape = [*full.shape]
        shape[dim] = plain(math.prod([framed.shape[0], length, block]))
        splits = [split for split in full.splits if split.dim != dim]
        for split in framed.splits:
            within = self.owners(part) if split.dim == 1 else split
            splits.append(within.moved(dim, within.digit.block * (length * block, block, 1)[split.dim]))
        return Layout.of(shape, splits, full.partial, full.reduction)

    def owners(self, part: int) -> Split:
        """How the mesh splits a part's tokens."""
        owners = self.tokens.owners
        assert owners is not None
        if self.tokens.is_dynamic:
            return replace(owners, digit=Digit(self._part_rows, self._slots))
        edges = itertools.accumulate((stop - start for start, stop in self._pieces(part)), initial=0)
        moved = dict(zip(self.tokens.shares, itertools.pairwise(edges), strict=True))
        owned = owners.onto(Digit(1, self.tokens.count)).ranges
        ranges = tuple(sets.union(moved[span] for span in spans) for spans in owned)
        return replace(owners, digit=Digit(1, self.length(part)), ranges=ranges)

    def take(self, x: torch.Tensor, full: Layout, part: int, rank: Rank) -> torch.Tensor:
        """This rank's shard of a part, from its shard `x` of all the tokens."""
        shape, dim = rank.shape(self.layout(full, part)), self.place.dim
        if 0 in self.layout(full, part).local_shape(rank.coordinate):
            return x.new_zeros(shape)
        if self.tokens.is_dynamic:
            slots, held = self._held_slots(full, rank)
            rows, slot_rows = rank.sizes([self._part_rows, self._slot_rows])
            index = torch.arange(slots * rows, device=x.device)
            index = index // rows * slot_rows + index % rows + part * rows
            framed = self._framed(x, full, [held], rank)
            return framed.index_select(dim + 1, index.clamp(max=held - 1)).reshape(shape)
        slots, shares = self._held_shares(full, rank)
        framed = self._framed(x, full, [slots, shares[-1][1]], rank)
        return take(framed, dim + 2, tuple(self._pieces(part, shares))).reshape(shape)

    def join(self, xs: Sequence[torch.Tensor], full: Layout, rank: Rank) -> torch.Tensor:
        shape, dim = rank.shape(full), self.place.dim
        if 0 in full.local_shape(rank.coordinate):
            return xs[0].new_zeros(shape)
        if self.tokens.is_dynamic:
            slots, held = self._held_slots(full, rank)
            rows, slot_rows = rank.sizes([self._part_rows, self._slot_rows])
            stacked = torch.cat([self._framed(x, full, [slots, rows], rank) for x in xs], dim + 2)
            index = torch.arange(held, device=stacked.device)
            if slots > 1:
                index = index // slot_rows * (self.parts * rows) + index % slot_rows
            return stacked.flatten(dim + 1, dim + 2).index_select(dim + 1, index).reshape(shape)
        slots, shares = self._held_shares(full, rank)
        if slots == len(shares) == 1 and sort_splits(full, self.place, self.tokens.count).shape[0] == 1:
            return torch.cat(list(xs), dim)
        runs = []
        for part, x in enumerate(xs):
            lengths = [stop - start for start, stop in self._pieces(part, shares)]
            framed = self._framed(x, full, [slots, sum(lengths)], rank)
            runs.append(framed.split(lengths, dim + 2) if len(lengths) > 1 else [framed])
        return join([run for share in zip(*runs, strict=True) for run in share], dim + 2).reshape(shape)

    def _held_slots(self, full: Layout, rank: Rank) -> tuple[int, Any]:
        """The number of slots on a rank, and its rows in all of them."""
        if owners_of(full, self.place, self.tokens.count):
            return 1, rank.size(self._slot_rows)
        return self._slots, rank.size(self.tokens.count)

    def _held_shares(self, full: Layout, rank: Rank) -> tuple[int, list[Span]]:
        """A rank's tokens as some equal runs of shares, counted from the start of a run."""
        shares = self.tokens.shares
        if owners_of(full, self.place, self.tokens.count):
            return 1, [(0, sort_splits(full, self.place, self.tokens.count).local_shape(rank.coordinate)[1])]
        return (len(shares), shares[:1]) if len({b - a for a, b in shares}) == 1 else (1, shares)

    def _framed(self, x: torch.Tensor, full: Layout, tokens: list[Any], rank: Rank) -> torch.Tensor:
        outer, _, inner = rank.shape(sort_splits(full, self.place, self.tokens.count))
        return x.reshape(*x.shape[: self.place.dim], outer, *tokens, inner, *x.shape[self.place.dim + 1 :])
