"""Keeps one user's measurements between runs. Losing it costs only the time to measure again."""

import contextlib
import functools
import hashlib
import json
from dataclasses import astuple, dataclass, field
from pathlib import Path

import torch
import triton

from ..files import cache_folder, source_digest, write_atomically
from ..runtime.table import TileFields, Verdict

FORMAT_VERSION = 2
PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Decision:
    """The verdicts for a graph that keeps the GPU busy and for one that waits on launches, and the tiles."""

    verdict: Verdict
    if_launch_bound: Verdict
    tiles: dict[str, TileFields] = field(default_factory=dict)

    def to_json(self) -> str:
        verdicts = [astuple(self.verdict), astuple(self.if_launch_bound)]
        return json.dumps({"version": FORMAT_VERSION, "verdicts": verdicts, "tiles": self.tiles})

    @staticmethod
    def from_json(text: str) -> "Decision":
        match json.loads(text):
            case {
                "version": version,
                "verdicts": [[bool(), str()] as a, [bool(), str()] as b],
                "tiles": dict(tiles),
            }:
                if version == FORMAT_VERSION and all(isinstance(tile, dict) for tile in tiles.values()):
                    return Decision(Verdict(*a), Verdict(*b), tiles)
        raise ValueError(f"not a tuning decision of version {FORMAT_VERSION}: {text[:80]}")


class Cache:
    """A file for each workload, so that processes never merge their writes."""

    def __init__(self, gpu: str) -> None:
        self.folder = cache_folder() / "tuning" / _digest(json.dumps([gpu, software()]))

    def load(self, key: str) -> Decision | None:
        try:
            return Decision.from_json(self._path(key).read_text())
        except (OSError, ValueError):
            return None

    def keep(self, key: str, decision: Decision) -> Decision:
        """Returns what later runs will find, which is another process's decision if that came first."""
        if earlier := self.load(key):
            return earlier
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), decision.to_json())
        return decision

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key)}.json"


def software() -> dict[str, str]:
    """Everything beside the GPU on which a measurement depends."""
    return {"torch": str(torch.__version__), "triton": triton.__version__, "kernels": _source_digest(PACKAGE)}


@functools.cache
def _source_digest(package: Path) -> str:
    return source_digest([package])[:20]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
