"""A whole mesh in one process. Ownership is worked out element by element, apart from the code under test."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch

from ..layout import Axis, Layout, Size, coordinates, plan_reshard
from ..runtime.exchange import COMBINE, Exchange, Resharding, run_step
from ..shards import Rank


class World:
    def __init__(self, axes: Iterable[Axis], lengths: Mapping[Any, int] | None = None) -> None:
        self.axes, self.lengths = tuple(axes), lengths or {}
        self.ranks = [Rank(place, self.size) for place in coordinates(self.axes)]

    def size(self, size: Size) -> int:
        return int(sympy.sympify(size).subs(self.lengths))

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

    def distribute(self, whole: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
        """Each rank's shard. Terms are random, and padding is poisoned."""
        assert layout.reduction == "sum" or not layout.pending or whole.is_floating_point()
        flat, terms = whole.flatten(), {}
        for place in coordinates(layout.pending):
            noise = torch.randint(0, 9, flat.shape).to(flat.dtype)
            rank = Rank(dict.fromkeys(self.axes, 0) | place)
            owned = torch.ones(flat.shape, dtype=torch.bool)
            if shared := [s for s in layout.splits if set(s.axes) & set(layout.pending)]:
                numbers = self.element_numbers(Layout(layout.shape, tuple(shared)), rank)
                owned = torch.isin(torch.arange(flat.numel()), numbers)
            terms[tuple(place.values())] = noise, owned
        order = list(terms)
        keeper = torch.stack([terms[key][1] * (1 + torch.rand(flat.shape)) for key in order]).argmax(0)
        values = {}
        for i, key in enumerate(order):
            noise = terms[key][0]
            if len(order) == 1:
                values[key] = flat
            elif layout.reduction == "sum":
                rest = sum(terms[other][0] * terms[other][1] for other in order if other != key)
                values[key] = torch.where(keeper == i, flat - rest, noise)
            else:
                values[key] = torch.where(
                    keeper == i, flat, flat + noise * (-1) ** (layout.reduction == "max")
                )
        poison = torch.tensor([float("nan") if whole.is_floating_point() else 99]).to(whole.dtype)
        return [
            torch.cat([values[tuple(r.coordinate[a] for a in layout.pending)], poison])[
                self.element_numbers(layout, r)
            ]
            for r in self.ranks
        ]

    def assert_holds(
        self, shards: list[torch.Tensor], layout: Layout, whole: torch.Tensor, **tolerance: Any
    ) -> None:
        """Every rank has the right shape, and every element that it owns has the right value."""
        numbers = [self.element_numbers(layout, rank) for rank in self.ranks]
        assert torch.cat([n.flatten() for n in numbers]).unique().ge(0).sum() == whole.numel()
        for rank, shard, mine in zip(self.ranks, shards, numbers, strict=True):
            assert list(shard.shape) == list(mine.shape) == rank.shape(layout)
            assert shard.dtype == whole.dtype
            total = torch.zeros(whole.numel(), dtype=whole.dtype)
            seen = torch.zeros(whole.numel(), dtype=torch.bool)
            for peer in self.peers(rank, layout.pending):
                at, term = numbers[peer][numbers[peer] >= 0], shards[peer][numbers[peer] >= 0]
                total[at] = torch.where(seen[at], COMBINE[layout.reduction](total[at], term), term)
                seen[at] = True
            at = mine[mine >= 0]
            torch.testing.assert_close(total[at], whole.flatten()[at], equal_nan=True, **tolerance)

    def peers(self, rank: Rank, axes: Iterable[Axis]) -> list[int]:
        places = [r.coordinate for r in self.ranks]
        return [places.index({**rank.coordinate, **place}) for place in coordinates(axes)]

    def reshard(self, shards: list[torch.Tensor], source: Layout, target: Layout) -> list[torch.Tensor]:
        for step in plan_reshard(source, target):
            runs = [run_step(x, step, rank) for x, rank in zip(shards, self.ranks, strict=True)]
            asked = [_advance(run, None) for run in runs]
            shards = [
                request
                if torch.is_tensor(request)
                else _advance(run, _answer([asked[p] for p in self.peers(rank, [request.axis])], rank))
                for run, request, rank in zip(runs, asked, self.ranks, strict=True)
            ]
        return shards


def _advance(run: Resharding, answer: Any) -> Any:
    try:
        return run.send(answer)
    except StopIteration as done:
        return done.value


def _answer(requests: list[Exchange], rank: Rank) -> list[torch.Tensor]:
    me = rank.coordinate[requests[0].axis]
    kind, mine = requests[me].kind, requests[me]
    assert all(request.kind == kind for request in requests)
    if kind == "all_to_all":
        assert [request.data[me].numel() for request in requests] == list(mine.incoming)
        return [request.data[me] for request in requests]
    stacked = torch.stack([request.data[0] for request in requests])
    if kind == "all_gather":
        return [stacked]
    total = functools.reduce(COMBINE[mine.reduction], stacked)
    return [total if kind == "all_reduce" else total[me]]
