"""What a pass did to a graph."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from ..recording import Node

_COMPARED = ("op", "arguments", "type", "layout", "moves")


class Changes(NamedTuple):
    """By the names of the nodes. A node is in one of these at most."""

    added: set[str]
    removed: list[Node]
    changed: dict[str, dict[str, object]]  # with the earlier value of each field that differs
    moved: set[str]


def changes_between(before: Sequence[Node], after: Sequence[Node]) -> Changes:
    places = {_identity(node): place for place, node in enumerate(before)}
    changes, kept = Changes(set(), [], {}, set()), {}
    for node in after:
        if (place := places.pop(_identity(node), None)) is None:
            changes.added.add(node.name)
            continue
        kept[place] = node.name
        old = before[place]
        if differing := [x for x in _COMPARED if old is not node and getattr(old, x) != getattr(node, x)]:
            changes.changed[node.name] = {field: getattr(old, field) for field in differing}
    changes.removed.extend(before[place] for place in places.values())
    changes.moved.update({kept[place] for place in _out_of_order(list(kept))} - changes.changed.keys())
    return changes


def _identity(node: Node) -> tuple[str, str, str]:
    """A pass that builds a new graph may give an old name to an unrelated node."""
    return node.name, node.module, node.source


def _out_of_order(places: list[int]) -> set[int]:
    """Those outside a longest increasing subsequence. In `[0, 3, 1, 2]`, only 3 has moved."""
    ends: list[int] = []  # the least last element of an increasing subsequence of each length
    previous: dict[int, int | None] = {}
    for place in places:
        length = bisect.bisect(ends, place)
        previous[place] = ends[length - 1] if length else None
        ends[length : length + 1] = [place]
    left, last = set(places), ends[-1] if ends else None
    while last is not None:
        left.remove(last)
        last = previous[last]
    return left
