"""Carries out a reshard step on one rank, up to the collective that it needs.

A step is a generator that yields its collective and is sent the result. The same code thus serves
eager runs, recorded graphs, buckets of several steps, and tests that simulate a mesh in one process.

For example, three rows are sharded over two ranks, and rank 1 gathers them from its shard `[30]`:

    step = run_step(shard, all_gather, rank)
    next(step)                        # yields an all_gather of [30, 0], padded to rank 0's two rows
    step.send([[[10, 20], [30, 0]]])  # is sent both parts, drops the padding, and returns [10, 20, 30]
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tpcompile.layout import Axis, Layout, Reduction, Size, Step
from tpcompile.layout import ranges as sets
from tpcompile.layout.planner import Kind, deliveries, differing_digits
from tpcompile.layout.ranges import Box
from tpcompile.shards import Rank, accumulator_type, identity, join, pad_end, take


@dataclass(frozen=True)
class Exchange:
    """One collective, with peers in the order of their coordinate on `axis`.

    | kind             | `data`                              | result                        |
    |------------------|-------------------------------------|-------------------------------|
    | `all_reduce`     | `[partial result]`                  | `[total]`                     |
    | `all_gather`     | `[part]`                            | `[parts stacked]`             |
    | `reduce_scatter` | `[each peer's partial, stacked]`    | `[this rank's total]`         |
    | `all_to_all`     | a flat tensor per peer              | one per peer, `incoming` long |
    """

    kind: Kind
    axis: Axis
    data: Sequence[Tensor]
    reduction: Reduction = "sum"
    incoming: Sequence[Any] = ()


Resharding: TypeAlias = Generator[Exchange, list[Tensor], Tensor]
Piece: TypeAlias = tuple[Box, Tensor]
COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def run_step(x: Tensor, step: Step, rank: Rank) -> Resharding:
    """This rank's shard in `step.target`, from its shard `x` in `step.source`."""
    if x.is_floating_point() and x.element_size() == 1 and step.communicates and not step.reduces:
        return (yield from run_step(x.view(torch.uint8), step, rank)).view(x.dtype)  # few ops take float8
    view = _FramedShard(x, step, rank)
    held, wanted = step.boxes(rank.coordinate) if step.axis else ([view.held], [view.wanted])
    if not any(map(sets.volume, wanted)):
        return x.new_zeros(rank.shape(step.target))
    if step.kind == "slice":
        return view.leave(view.take(view.enter(), view.held, view.wanted))
    assert step.axis is not None
    if step.kind == "all_reduce":
        return (yield Exchange("all_reduce", step.axis, [x], step.source.reduction))[0]
    me = rank.coordinate[step.axis]
    if step.kind == "keep_once":
        return view.leave(_keep_once(view, held[:me]))
    exchange = {"all_gather": _all_gather, "reduce_scatter": _reduce_scatter, "all_to_all": _all_to_all}
    return view.leave((yield from exchange[step.kind](view, step.axis, held, wanted)))


class _FramedShard:
    """A shard reshaped so that each split has a dimension of its own, and each rank owns a plain box.

    `dims[i]` is the dimension of the frame's digit `i`. A dynamic length is padded to equal slots, and takes
    two dimensions: the slot, and the row within it.
    """

    def __init__(self, x: Tensor, step: Step, rank: Rank) -> None:
        self.x, self.step, self.rank, self.frame = x, step, rank, step.frame
        self.held = self.frame.box(step.source, rank.coordinate)
        self.wanted = self.frame.box(step.target, rank.coordinate)
        self._flat_dims = self.frame.view([1] * len(self.held))[1]
        padded = [digit.length is not None for _, digit in self.frame.digits]
        self.dims = [dim + sum(padded[:i]) for i, dim in enumerate(self._flat_dims)]

    def shape(self, box: Box) -> list[Any]:
        shape = self.frame.view([sets.count(ranges) for ranges in box])[0]
        for dim, (_, digit) in zip(self.dims, self.frame.digits, strict=True):
            if digit.length is not None:
                shape.insert(dim + 1, digit.slot_rows)
        return self.rank.sizes(shape)

    def enter(self) -> Tensor:
        """The shard, padded and reshaped into the frame."""
        x = self.x
        if unpadded := self.frame.whole_dynamic_digits(self.step.source):
            x = x.reshape(self._flat_shape(self.held, self.step.source))
        for i in unpadded:
            digit = self.frame.digits[i][1]
            assert digit.length is not None
            x = pad_end(x, self._flat_dims[i], self.rank.size(digit.extent * digit.slot_rows - digit.length))
        return x.reshape(self.shape(self.held))

    def leave(self, x: Tensor) -> Tensor:
        """The inverse of `enter`, for the target layout."""
        if unpadded := self.frame.whole_dynamic_digits(self.step.target):
            x = x.reshape(self._flat_shape(self.wanted, None))
        for i in unpadded:
            length = self.rank.size(self.frame.digits[i][1].length)
            # Copied, or later views would guard on whether this length leaves any padding.
            x = torch.ops.aten.slice.Tensor(x, self._flat_dims[i], 0, length)
            x = x.clone(memory_format=torch.contiguous_format)
        return x.reshape(self.rank.shape(self.step.target))

    def _flat_shape(self, box: Box, stored_as: Layout | None) -> list[Any]:
        unpadded = self.frame.whole_dynamic_digits(stored_as) if stored_as else []
        counts: list[Size] = [
            digit.length if i in unpadded else sets.count(box[i]) * digit.slot_rows
            for i, (_, digit) in enumerate(self.frame.digits)
        ]
        return self.rank.sizes(self.frame.view(counts)[0])

    def filled(self, box: Box, reduction: Reduction = "sum", dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.x.dtype
        return torch.full(self.shape(box), identity(reduction, dtype), dtype=dtype, device=self.x.device)

    def take(self, x: Tensor, held: Box, wanted: Box) -> Tensor:
        if not sets.volume(wanted):
            return self.filled(wanted)
        for i in differing_digits([held, wanted]):
            x = take(x, self.dims[i], sets.positions(wanted[i], held[i]))
        return x

    def assemble(self, pieces: list[Piece], reduction: Reduction) -> Tensor:
        """The wanted box from pieces that may leave gaps. Where they overlap, they are reduced."""
        if not pieces:
            return self.filled(self.wanted, reduction)
        dtype = accumulator_type(self.x.dtype) if _overlap(box for box, _ in pieces) else self.x.dtype
        totals: dict[Box, Tensor] = {}
        for box, x in pieces:
            totals[box] = COMBINE[reduction](totals[box], x) if box in totals else x.to(dtype)
        differing = differing_digits([*totals, self.wanted])
        if len(differing) == 1 and not _overlap(totals):
            return self._concatenate(list(totals.items()), differing[0], reduction).to(self.x.dtype)
        spread = []
        for box, x in totals.items():
            for i in differing_digits([box, self.wanted]):
                x = self._concatenate([(box, x)], i, reduction)
                box = (*box[:i], self.wanted[i], *box[i + 1 :])
            spread.append(x)
        return functools.reduce(COMBINE[reduction], spread).to(self.x.dtype)

    def _concatenate(self, pieces: list[Piece], i: int, reduction: Reduction) -> Tensor:
        """Concatenates pieces that differ in digit `i` alone, with the identity in the gaps."""
        runs = [
            (run, take(x, self.dims[i], sets.positions((run,), box[i])) if len(box[i]) > 1 else x)
            for box, x in pieces
            for run in box[i]
        ]
        box, x = pieces[0]
        for gap in sets.subtract(self.wanted[i], sets.union(run for run, _ in runs)):
            runs.append((gap, self.filled((*box[:i], (gap,), *box[i + 1 :]), reduction, x.dtype)))
        return join([x for _, x in sorted(runs, key=lambda run: run[0])], self.dims[i])


def _overlap(boxes: Iterable[Box]) -> bool:
    return any(sets.volume(sets.overlap(a, b)) for a, b in itertools.combinations(boxes, 2))


def _keep_once(view: _FramedShard, earlier: list[Box]) -> Tensor:
    """Turns copies into partial results: what an earlier rank holds too becomes the identity here."""
    kept = [view.held]
    for other in earlier:
        kept = [rest for box in kept for rest in sets.outside(box, other)]
    x = view.enter()
    pieces = [(box, view.take(x, view.held, box)) for box in kept if sets.volume(box)]
    return view.assemble(pieces, view.step.target.reduction)


def _is_even(parts: list[Box], full: Box, i: int) -> bool:
    """Whether `parts` are equal chunks of `full` along digit `i`, in order."""
    count, positions = sets.count(full[i]), tuple(sets.positions(part[i], full[i]) for part in parts)
    return not count % len(parts) and positions == sets.chunks(count, len(parts))


def _all_gather(view: _FramedShard, axis: Axis, held: list[Box], wanted: list[Box]) -> Resharding:
    (i,) = differing_digits([*held, view.wanted])
    dim, counts = view.dims[i], [sets.count(box[i]) for box in held]
    part = pad_end(view.enter(), dim, max(counts) - sets.count(view.held[i]))
    (stacked,) = yield Exchange("all_gather", axis, [part])
    if _is_even(held, view.wanted, i):
        return stacked.movedim(0, dim).reshape(view.shape(view.wanted))
    pieces = [(held[peer], stacked[peer].narrow(dim, 0, n)) for peer, n in enumerate(counts) if n]
    return view.assemble(pieces, "sum")


def _reduce_scatter(view: _FramedShard, axis: Axis, held: list[Box], wanted: list[Box]) -> Resharding:
    (i,) = differing_digits([*wanted, view.held])
    dim, counts, x = view.dims[i], [sets.count(box[i]) for box in wanted], view.enter()
    if _is_even(wanted, view.held, i):
        stacked = x.unflatten(dim, (axis.size, counts[0])).movedim(dim, 0)
    else:
        parts = (view.take(x, view.held, box) for box in wanted)
        stacked = torch.stack([pad_end(part, dim, max(counts) - part.shape[dim]) for part in parts])
    (total,) = yield Exchange("reduce_scatter", axis, [stacked], view.step.source.reduction)
    return total.narrow(dim, 0, sets.count(view.wanted[i]))


def _all_to_all(view: _FramedShard, axis: Axis, held: list[Box], wanted: list[Box]) -> Resharding:
    me, x = view.rank.coordinate[axis], view.enter()
    routes = [deliveries(held, box, peer, view.step.reduces) for peer, box in enumerate(wanted)]
    outgoing = [
        join([view.take(x, view.held, box).flatten() for box in route[me]], 0)
        if peer != me and route[me]
        else x.new_zeros(0)
        for peer, route in enumerate(routes)
    ]
    lengths = [
        [math.prod(view.shape(box)) for box in boxes if peer != me] for peer, boxes in enumerate(routes[me])
    ]
    received = yield Exchange("all_to_all", axis, outgoing, incoming=[sum(sizes) for sizes in lengths])
    pieces: list[Piece] = []
    for peer, boxes in enumerate(routes[me]):
        if peer == me:
            pieces += [(box, view.take(x, view.held, box)) for box in boxes]
        elif boxes:
            parts = received[peer].split(lengths[peer]) if len(boxes) > 1 else [received[peer]]
            pieces += [(box, part.reshape(view.shape(box))) for box, part in zip(boxes, parts, strict=True)]
    return view.assemble(pieces, view.step.source.reduction)
