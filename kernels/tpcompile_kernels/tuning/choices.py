"""Finds the tile choices that a workload makes, and overrides them."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..runtime.offline import Collector, Launch
from ..runtime.table import TileFields, Tiles, fields_of, matching, tile_key
from ..runtime.target import AnyTile, Problem, Runner, Target
from ..workload import Workload


class WithTiles(Runner):
    """Launches through another runner with `tiles`, and records the candidates that were `offered`."""

    def __init__(self, runner: Runner, tiles: Tiles) -> None:
        self.target = runner.target
        self.offered: dict[str, list[TileFields]] = {}
        self._runner = runner
        self._tiles = tiles

    def choose(self, kernel: str, problem: Problem, candidates: Sequence[AnyTile]) -> AnyTile:
        key = tile_key(kernel, problem)
        if len(candidates) > 1 and key not in self.offered:  # later calls cost what `Gpu.choose` does
            self.offered[key] = list(map(fields_of, candidates))
        return matching(candidates, self._tiles.get(key))

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self._runner.launch(kernel, programs, **arguments)


def on_meta(workload: Workload) -> Callable[[Runner], object]:
    inputs = workload.inputs(torch.device("meta"))
    with torch.no_grad():
        grads = [torch.empty_like(result) for result in workload.plain(*inputs)] if workload.training else []
    return torch.no_grad()(lambda runner: workload.fused(runner, inputs, grads))


def every_launch(launcher: Callable[[Runner], object], target: Target) -> list[tuple[Launch, TileFields]]:
    """One launch for each binary that any candidate needs, with the tile chosen for it, if any."""
    found: dict[str, tuple[Launch, TileFields]] = {}
    queue: list[dict[str, TileFields]] = [{}]
    seen: set[str] = set()
    for tiles in queue:  # it grows, since one choice may lead to another
        recorder = _TileRecorder(target, tiles)
        launcher(recorder)
        for launch, tile in zip(recorder.collector.launches, recorder.labels, strict=True):
            found.setdefault(launch.key, (launch, tile))
        for key, candidates in recorder.offered.items():
            if key not in seen:
                seen.add(key)
                queue += [tiles | {key: candidate} for candidate in candidates[1:]]
    return list(found.values())


class _TileRecorder(WithTiles):
    def __init__(self, target: Target, tiles: Tiles) -> None:
        self.collector = Collector(target)
        super().__init__(self.collector, tiles)
        self.labels: list[TileFields] = []
        self._unused: dict[str, TileFields] = {}

    def choose(self, kernel: str, problem: Problem, candidates: Sequence[AnyTile]) -> AnyTile:
        tile = super().choose(kernel, problem, candidates)
        self._unused[kernel] = fields_of(tile)
        return tile

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        super().launch(kernel, programs, **arguments)
        # A launcher may choose for several kernels before it launches the first.
        names = sorted(self._unused, key=lambda name: not kernel.__name__.startswith(name))
        self.labels.append(self._unused.pop(names[0]) if names else {})


def precompile(workloads: Iterable[Workload], target: Target, threads: int) -> int:
    """Fills Triton's cache with every candidate, and returns the number of binaries.

    It raises nothing: whatever fails here fails again, and is reported, when it is launched.
    """
    launches: dict[str, Launch] = {}
    for workload in workloads:
        with contextlib.suppress(Exception):
            launches |= {launch.key: launch for launch, _ in every_launch(on_meta(workload), target)}
    with ThreadPoolExecutor(threads) as pool:
        compiling = [pool.submit(launch.compile) for launch in launches.values()]
    return sum(future.exception() is None for future in compiling)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
