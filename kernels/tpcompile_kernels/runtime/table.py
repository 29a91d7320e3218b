"""The tuning table of one GPU model: which tile each kernel takes, and which fusions pay."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .target import AnyTile, Problem

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "tables"

TileFields = dict[str, Any]
Tiles = Mapping[str, TileFields]  # by `tile_key`


@dataclass(frozen=True)
class Verdict:
    """Whether to use a fusion on this GPU, and why or why not."""

    use: bool
    reason: str


@dataclass(frozen=True)
class Table:
    gpu: str
    measured_with: dict[str, Any] = field(default_factory=dict)
    tiles: dict[str, TileFields] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.gpu.lower()).strip("-") + ".json"

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1, sort_keys=True) + "\n"

    @staticmethod
    def read(path: Path) -> "Table":
        document = json.loads(path.read_text())
        if document.pop("version", None) != FORMAT_VERSION:
            raise ValueError(f"{path} is not a table of version {FORMAT_VERSION}: run `python -m bench gpu`")
        verdicts = {key: Verdict(**verdict) for key, verdict in document.pop("verdicts").items()}
        return Table(**document, verdicts=verdicts)


def shipped_table(gpu: str) -> Table:
    """An empty one for a model that has not been tuned."""
    path = SHIPPED / Table(gpu).file_name
    return Table.read(path) if path.exists() else Table(gpu)


def bucket(size: int) -> int:
    """The least power of two that holds `size`."""
    return size if size < 2 else 1 << (size - 1).bit_length()


def tile_key(kernel: str, problem: Problem) -> str:
    """Sizes are rounded up to powers of two: a tile suits nearby sizes, and is right for any."""
    return _tile_key(kernel, tuple(problem.items()))


@functools.lru_cache(maxsize=4096)
def _tile_key(kernel: str, problem: tuple[tuple[str, Any], ...]) -> str:
    facts = (f"{name}={bucket(value) if type(value) is int else value}" for name, value in sorted(problem))
    return " ".join([kernel, *facts])


def fields_of(tile: Any) -> TileFields:
    return {name: getattr(tile, name) for name in tile.__dataclass_fields__}


def matching(candidates: Sequence[AnyTile], wanted: TileFields | None) -> AnyTile:
    """The launcher's guess, unless `wanted` is one of its candidates."""
    if wanted is not None:
        for candidate in candidates:
            if fields_of(candidate) == wanted:
                return candidate
    return candidates[0]
