"""Finds the tile choices that a workload makes, and steers them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tpcompile_kernels.runtime.table import TileFields, Tiles, fields_of, matching, tile_key
from tpcompile_kernels.runtime.target import Problem, Runner, Tile
from tpcompile_kernels.workload import Workload


class Steered(Runner):
    """Launches through another runner with `tiles`, and notes what there was to choose from."""

    def __init__(self, runner: Runner, tiles: Tiles) -> None:
        self.target = runner.target
        self.offered: dict[str, list[TileFields]] = {}
        self._runner = runner
        self._tiles = tiles

    def choose(self, kernel: str, problem: Problem, candidates: Sequence[Tile]) -> Tile:
        key = tile_key(kernel, problem)
        if len(candidates) > 1 and key not in self.offered:  # later calls cost what `Gpu.choose` does
            self.offered[key] = list(map(fields_of, candidates))
        return matching(candidates, self._tiles.get(key))

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self._runner.launch(kernel, programs, **arguments)


def launch_every_candidate(workload: Workload, runner: Runner) -> Iterator[Tiles]:
    """Runs `workload` on meta tensors until every candidate has been taken.

    It yields the choices that depart from the guesses before each run.
    """
    inputs = workload.inputs(torch.device("meta"))
    with torch.no_grad():
        grads = [torch.empty_like(result) for result in workload.plain(*inputs)] if workload.training else []
    pending: list[dict[str, TileFields]] = [{}]
    seen: set[str] = set()
    for tiles in pending:  # it grows, since one choice may lead to another
        yield tiles
        steered = Steered(runner, tiles)
        with torch.no_grad():
            workload.fused(steered, inputs, grads)
        for key, candidates in steered.offered.items():
            if key not in seen:
                seen.add(key)
                pending += [tiles | {key: candidate} for candidate in candidates[1:]]
