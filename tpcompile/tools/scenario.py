"""What `explain` and `verify` are asked about: a model, a mesh and the size of a step."""

import argparse
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

from tpcompile.api.roles import Roles, assign_roles

ROLES = ("data_parallel", "fully_shard", "context_parallel", "expert_parallel")  # that take axes' names


@dataclass(frozen=True)
class Scenario:
    """`None` leaves a choice to the model. `batch` counts the sequences of all ranks together."""

    model: str
    mesh: Mapping[str, int]
    plan: Path | None = None
    sequence_parallel: bool = False
    batch: int | None = None
    length: int | None = None
    dtype: str | None = None
    inference: bool = False
    trust_remote_code: bool = False
    data_parallel: tuple[str, ...] = ()
    fully_shard: tuple[str, ...] = ()
    context_parallel: tuple[str, ...] = ()
    expert_parallel: tuple[str, ...] = ()

    @staticmethod
    def from_arguments(arguments: argparse.Namespace) -> "Scenario":
        """Once any axis has a role, the compiler splits the batch, also along the axes that were left out."""
        given = Scenario(**{field.name: getattr(arguments, field.name) for field in fields(Scenario)})
        if not any(given.roles):
            return given
        return replace(given, data_parallel=(*given.data_parallel, *given.input_axes))

    @property
    def is_function(self) -> bool:
        """Whether the model is given as `file.py:function`, and not by a name or a path."""
        return ":" in self.model and not os.path.exists(self.model)

    @property
    def mesh_text(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.mesh.items())

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def roles(self) -> Roles:
        return assign_roles(list(self.mesh), {role: getattr(self, role) for role in ROLES})

    @property
    def roles_text(self) -> str:
        """Empty if no axis was given a role."""
        if not any(self.roles):
            return ""
        return f"{self.roles}, " + (
            f"tensor axis {self.tensor_axis}" if self.tensor_axis else "no tensor axis"
        )

    @property
    def tensor_axis(self) -> str | None:
        return self.roles.tensor_axis(list(self.mesh))

    @property
    def token_axes(self) -> tuple[str, ...]:
        """Those that split the batch or the sequence."""
        return tuple(name for name, size in self.mesh.items() if name != self.tensor_axis and size > 1)

    @property
    def input_axes(self) -> tuple[str, ...]:
        """Those of them without a role, along which the inputs are given split."""
        return tuple(name for name in self.token_axes if name not in self.roles.token_axes)

    @property
    def replicas(self) -> int:
        """Into how many shares the batch is split."""
        return self.size_of(name for name in self.token_axes if name not in self.context_parallel)

    def size_of(self, axes: Iterable[str | None]) -> int:
        return math.prod(self.mesh[name] for name in axes if name is not None)
