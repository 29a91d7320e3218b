"""What each axis of a mesh is for. The command reads this file before it imports torch, so it imports only
the standard library."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Roles(NamedTuple):
    """The mesh axes by role, as their names."""

    tensor: str  # styles and inferred plans split the weights along it
    data: tuple[str, ...]  # they split the batch, so a weight that is split along one is gathered for use


def assign_roles(names: Sequence[str], splits_batch: Collection[str] = ()) -> Roles:
    """The tensor axis is "tp", or else the last axis that does not split the batch, or else the last of all.

    The other axes in `splits_batch` are the data axes.
    """
    tensor = max(reversed(names), key=lambda name: (name == "tp", name not in splits_batch))
    return Roles(tensor, tuple(name for name in names if name in splits_batch and name != tensor))


def tensor_axis(names: Sequence[str]) -> str:
    """The axis named "tp", or else the last."""
    return assign_roles(names).tensor
