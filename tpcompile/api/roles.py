"""What each axis of a mesh is for. The command reads this file before it imports torch, so it imports only
the standard library."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

AxisNames: TypeAlias = str | Sequence[str] | None  # as a user gives a role


class Roles(NamedTuple):
    """For each keyword of `parallelize`, the names of its axes, in the order of the mesh."""

    data_parallel: tuple[str, ...] = ()
    fully_shard: tuple[str, ...] = ()
    context_parallel: tuple[str, ...] = ()
    sequence_parallel: tuple[str, ...] = ()  # the tensor axis, or none
    expert_parallel: tuple[str, ...] = ()  # these may have another role too

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """An axis that splits the sequence may shard weights too, and then leaves the batch alone."""
        names = (*self.data_parallel, *self.fully_shard)
        return tuple(name for name in names if name not in self.context_parallel)

    @property
    def token_axes(self) -> tuple[str, ...]:
        """Those along which each rank runs the whole model, on its own tokens."""
        return (*self.batch_axes, *self.context_parallel)

    def tensor_axis(self, names: Sequence[str]) -> str | None:
        """Of a mesh with these axes: "tp", or else the last that has no other role."""
        free = [name for name in names if name not in self.token_axes]
        return "tp" if "tp" in free else free[-1] if free else None

    def keywords(self) -> dict[str, tuple[str, ...]]:
        """Those that are set."""
        return {role: names for role, names in self._asdict().items() if names}

    def __str__(self) -> str:
        return ", ".join(f"{role} over {' and '.join(x)}" for role, x in self.keywords().items()) or "none"


NO_ROLES = Roles()


def assign_roles(names: Sequence[str], given: Mapping[str, AxisNames]) -> Roles:
    """The roles on a mesh with the axes `names`. Raises a `ValueError` that names the cause and the fix."""
    roles = Roles(**{role: _axes_of(role, value, names) for role, value in given.items()})
    for role, axes in roles.keywords().items():
        if "tp" in axes and role != "expert_parallel":
            raise ValueError(
                f"{role} names the axis 'tp', which is the tensor axis. Give the axis another name, such as "
                f"{'cp' if role == 'context_parallel' else 'dp'!r}"
            )
    for other in ("fully_shard", "context_parallel"):
        if shared := [name for name in roles.data_parallel if name in getattr(roles, other)]:
            raise ValueError(
                f"data_parallel and {other} cannot share the axis {shared[0]!r}. Give each an axis of its own"
            )
    if roles.fully_shard and set(roles.fully_shard) <= set(roles.context_parallel):
        name = roles.fully_shard[0]
        raise ValueError(
            f"fully_shard and context_parallel cannot share the axis {name!r} alone, since one splits the "
            "batch and the other the sequence. Give fully_shard an axis of its own, if only of size 1. "
            f"With {name!r} named beside that axis, the weights are sharded over both"
        )
    return roles


def _axes_of(role: str, value: object, names: Sequence[str]) -> tuple[str, ...]:
    axes = () if value is None else (value,) if isinstance(value, str) else value
    choices = ", ".join(map(repr, names))
    if not isinstance(axes, tuple | list) or not all(isinstance(axis, str) for axis in axes):
        raise ValueError(f"{role} takes the name of a mesh axis, or a tuple of names. Choose from {choices}")
    for i, axis in enumerate(axes):
        if axis not in names:
            raise ValueError(
                f"{role} names the axis {axis[:80]!r}, which the mesh lacks. Choose from {choices}"
            )
        if axis in axes[:i]:
            raise ValueError(f"{role} names the axis {axis!r} twice. Name it once")
    return tuple(name for name in names if name in axes)
