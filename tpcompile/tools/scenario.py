"""What `explain` and `verify` are asked about: a model, a mesh and the size of a step."""

import argparse
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from tpcompile.api.roles import NO_ROLES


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

    @staticmethod
    def from_arguments(arguments: argparse.Namespace) -> "Scenario":
        return Scenario(**{field.name: getattr(arguments, field.name) for field in fields(Scenario)})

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
    def tensor_axis(self) -> str:
        return NO_ROLES.tensor_axis(list(self.mesh)) or ""

    @property
    def batch_axes(self) -> tuple[str, ...]:
        return tuple(name for name, size in self.mesh.items() if name != self.tensor_axis and size > 1)

    @property
    def replicas(self) -> int:
        return self.ranks // self.mesh[self.tensor_axis]
