"""The facts about a device that decide tiles and grids, and the interface that launchers use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

AnyTile = TypeVar("AnyTile")
Problem = Mapping[str, int | bool | str]


@dataclass(frozen=True)
class Target:
    capability: int | None  # 90 for sm_90, None for the interpreter's own tiles
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    l2_cache: int  # bytes
    amd_architecture: str | None = None  # such as "gfx942"; `capability` is then None

    @property
    def is_cpu(self) -> bool:
        return self.capability is None and self.amd_architecture is None

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def uses_descriptors(self) -> bool:
        # Without the copy engine Triton lowers a descriptor to loads of one element.
        return self.is_cpu or (self.capability or 0) >= 90


H100 = Target(capability=90, multiprocessors=132, shared_memory=227 * 1024, l2_cache=50 * 2**20)
A100 = Target(capability=80, multiprocessors=108, shared_memory=163 * 1024, l2_cache=40 * 2**20)
B200 = Target(capability=100, multiprocessors=148, shared_memory=227 * 1024, l2_cache=126 * 2**20)
MI300 = Target(
    None, multiprocessors=304, shared_memory=64 * 1024, l2_cache=4 * 2**20, amd_architecture="gfx942"
)
CPU = Target(capability=None, multiprocessors=1, shared_memory=0, l2_cache=0)


class Runner(Protocol):
    """Launchers are written against this, so all runners see the same kernel and arguments."""

    target: Target

    def choose(self, kernel: str, problem: Problem, candidates: Sequence[AnyTile]) -> AnyTile:
        """One of `candidates`, which are frozen dataclasses with the untuned guess first.

        `problem` holds what the best choice depends on. Its sizes are exact; the tuning table rounds them.
        """
        return candidates[0]

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """Runs `kernel` on a one-dimensional grid, the only kind that may exceed 65,535 programs."""
