"""The reshard planner: the steps that take a value from one layout to another.

It changes one mesh axis at a time. For each axis it compares the boxes that the ranks hold with those that
they want, which determines the collective, and steps that shrink the data come first.

For example, a partial sum over tp is wanted with its rows split over dp. Along dp each rank already holds
what it wants, so that is a slice. Along tp the ranks hold and want the same box, so that is an all-reduce.
The slice comes first, and on 2 dp ranks it halves what the all-reduce sends.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

from . import ranges as sets
from .frame import Frame, common_frame
from .layout import Layout
from .ranges import Box
from .split import Axis, Coordinate, Inexpressible, coordinates

Kind: TypeAlias = Literal["slice", "keep_once", "reduce_scatter", "all_reduce", "all_to_all", "all_gather"]
# Steps that shrink the data come before steps that grow it.
_ORDER: tuple[Kind, ...] = ("slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather")


@dataclass(frozen=True)
class Step:
    """One step of a reshard: a local operation, or a collective among the ranks along `axis`.

    `keep_once` turns copies into partial results: one owner keeps each element, and the others hold zero
    or whatever else leaves the reduction unchanged.
    """

    kind: Kind
    axis: Axis | None
    source: Layout
    target: Layout
    traffic: float = 0.0  # the fraction of the full tensor that the busiest rank receives

    @property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "keep_once")

    @property
    def reduces(self) -> bool:
        return self.axis in self.source.partial

    @property
    def frame(self) -> Frame:
        return common_frame(self.source, self.target)

    def boxes(self, rank: Coordinate) -> tuple[list[Box], list[Box]]:
        """What each of `rank`'s peers holds, and what each wants."""
        assert self.axis is not None
        peers = [{**rank, self.axis: i} for i in range(self.axis.size)]
        frame = self.frame
        return frame.boxes(self.source, peers), frame.boxes(self.target, peers)


def differing_digits(boxes: list[Box]) -> list[int]:
    return [i for i, column in enumerate(zip(*boxes, strict=True)) if len(set(column)) > 1]


def deliveries(held: list[Box], wanted: Box, receiver: int, reduces: bool) -> list[list[Box]]:
    """The pieces of `wanted` that each peer supplies: all that it holds if `reduces`.

    Otherwise one copy is enough, and comes from the nearest peer that has it.
    """
    pieces: list[list[Box]] = [[] for _ in held]
    missing = [wanted]
    for distance in range(len(held)):
        peer = (receiver + distance) % len(held)
        pieces[peer] = [piece for box in missing if sets.volume(piece := sets.overlap(box, held[peer]))]
        if not reduces:
            missing = [rest for box in missing for rest in sets.outside(box, held[peer])]
    return pieces


@lru_cache(maxsize=65536)
def plan_reshard(source: Layout, target: Layout) -> tuple[Step, ...]:
    steps: list[Step] = []
    current = source
    while current != target:
        moves = [_move(current, target, axis) for axis in sorted({*current.axes, *target.axes})]
        ranked = [move for move in moves if move is not None]
        if ranked:
            steps.append(min(ranked, key=lambda move: (move[0], _ORDER.index(move[1].kind)))[1])
        elif current.splits != target.splits:
            sliced = target.with_partial(current.partial, current.reduction)
            steps.append(Step("slice", None, current, sliced))
        else:
            axis = next(axis for axis in target.partial if axis not in current.partial)
            partial = current.with_partial((*current.partial, axis), target.reduction)
            steps.append(Step("keep_once", axis, current, partial))
        current = steps[-1].target
    return tuple(steps)


def _move(current: Layout, target: Layout, axis: Axis) -> tuple[bool, Step] | None:
    """The next step along `axis`, and whether it is a detour: a gather for lack of a direct step."""
    held, wanted = current.splits_on(axis), target.splits_on(axis)
    stays_partial = axis in target.partial and current.reduction == target.reduction
    if held == wanted and (axis not in current.partial or stays_partial):
        return None
    gathered = current.gathered(axis)
    direct = all(len(split.axes) == 1 for split in held + wanted) and all(
        a.dim != b.dim or a.digit.is_apart_from(b.digit) for a in wanted for b in gathered.splits
    )
    # The axis may also split further what others have split, as sequence parallelism does a rank's context.
    is_nested = not direct and bool(wanted) and target.gathered(axis).splits == gathered.splits
    if direct or is_nested:
        try:
            splits = target.splits if is_nested else gathered.splits + wanted
            goal = Layout.of(current.shape, splits, gathered.partial, gathered.reduction)
            return False, _step(current, goal, axis)
        except Inexpressible:
            pass
    return None if gathered == current else (True, _step(current, gathered, axis))


@lru_cache(maxsize=65536)
def _step(source: Layout, target: Layout, axis: Axis) -> Step:
    """Names the cheapest collective that serves every group of ranks along `axis`."""
    draft = Step("all_to_all", axis, source, target)
    touched = [split for layout in (source, target) for split in layout.splits_on(axis)]
    # Other axes only scale the boxes, unless they share a split with this one.
    linked = sorted({other for split in touched for other in split.axes} - {axis})
    fullest = dict.fromkeys(target.axes, 0)
    for split in source.splits:
        fullest |= split.fullest_rank
    groups = [draft.boxes(fullest | rank) for rank in coordinates(linked)]
    kinds = {_kind(held, wanted, draft.reduces) for held, wanted in groups}
    kind: Kind = kinds.pop() if len(kinds) == 1 else "all_to_all"
    received = max(_received(kind, held, wanted, draft.reduces) for held, wanted in groups)
    return Step(kind, axis, source, target, received / math.prod(d.extent for _, d in draft.frame.digits))


def _kind(held: list[Box], wanted: list[Box], reduces: bool) -> Kind:
    if not reduces and all(
        sets.overlap(a, b) == b or not sets.volume(b) for a, b in zip(held, wanted, strict=True)
    ):
        return "slice"
    if reduces and len({*held, *wanted}) == 1:
        return "all_reduce"
    if reduces and _partitions(wanted, held):
        return "reduce_scatter"
    if not reduces and _partitions(held, wanted):
        return "all_gather"
    return "all_to_all"


def _partitions(parts: list[Box], wholes: list[Box]) -> bool:
    """Whether all of `wholes` are the same box, and `parts` partition it along one digit."""
    return (
        len(set(wholes)) == 1
        and len(differing_digits([*parts, wholes[0]])) == 1
        and sum(map(sets.volume, parts)) == sets.volume(wholes[0])
        and sets.are_disjoint(parts)
    )


def _received(kind: Kind, held: list[Box], wanted: list[Box], reduces: bool) -> float:
    peers = len(held)
    if kind == "slice":
        return 0
    if kind == "all_reduce":
        return 2 * (peers - 1) / peers * sets.volume(held[0])
    if kind != "all_to_all":
        return (peers - 1) * max(map(sets.volume, held if kind == "all_gather" else wanted))
    # What `deliveries` would bring, without a walk over all pairs of peers.
    holders = Counter(held)
    due = {
        want: sum(n * sets.volume(sets.overlap(want, box)) for box, n in holders.items())
        if reduces
        else sets.volume(want)
        for want in set(wanted)
    }
    return max(
        due[want] - sets.volume(sets.overlap(want, own)) for own, want in zip(held, wanted, strict=True)
    )
