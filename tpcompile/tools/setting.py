"""A model on a mesh, as `explain` and `verify` are asked about it."""

import argparse
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path


@dataclass(frozen=True)
class Setting:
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
    def from_arguments(arguments: argparse.Namespace) -> "Setting":
        return Setting(**{field.name: getattr(arguments, field.name) for field in fields(Setting)})

    @property
    def is_function(self) -> bool:
        """Whether the model is `file.py:function`, and not a Hugging Face config."""
        return ":" in self.model and not os.path.exists(self.model)

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def tensor_axis(self) -> str:
        return "tp" if "tp" in self.mesh else list(self.mesh)[-1]

    @property
    def batch_axes(self) -> tuple[str, ...]:
        return tuple(name for name, size in self.mesh.items() if name != self.tensor_axis and size > 1)

    @property
    def replicas(self) -> int:
        return self.ranks // self.mesh[self.tensor_axis]
