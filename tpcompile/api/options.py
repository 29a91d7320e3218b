"""The options of `torch.compile(..., backend="tpcompile", options=...)`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpcompile.errors import ShardingError, suggestion

_CHOICES: dict[str, tuple[Any, ...]] = {
    "kernels": ("auto", "triton", "torch"),
    "transport": ("auto", "peer", "process_group"),
    "overlap": (True, "always", False),
    "codegen": ("inductor", "eager"),
    "checks": (True, "values", False),
}


@dataclass(frozen=True)
class Options:
    kernels: str = "auto"
    transport: str = "auto"
    overlap: bool | str = True
    codegen: str = "inductor"
    checks: bool | str = True
    dump: Path | None = None

    @property
    def shared(self) -> dict[str, Any]:
        """Those that all ranks must have alike."""
        return {name: getattr(self, name) for name in _CHOICES}

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        values = dict(given or {})
        dump = values.pop("dump", None) or os.environ.get("TPCOMPILE_DUMP") or None
        if not isinstance(dump, str | os.PathLike | None):
            raise ShardingError(f"The option dump={dump!r} is not a path. Give the folder to write to.")
        for name, value in values.items():
            if name not in _CHOICES:
                raise ShardingError(f"There is no option {name!r}. {suggestion(name, [*_CHOICES, 'dump'])}")
            if not any(type(value) is type(choice) and value == choice for choice in _CHOICES[name]):
                choices = ", ".join(map(repr, _CHOICES[name]))
                raise ShardingError(f"The option {name}={value!r} is not known. Choose from {choices}.")
        return Options(**values, dump=None if dump is None else Path(dump))
