"""A rank's own choices. They change its speed, and nothing that its peers see."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..operands import MAX_TILE_ROWS, block_covering, ceil_div
from ..projection.tiles import GemmTile
from ..runtime import Runner, Target
from .peers import Peers

# By the bytes of an element, the large tile first. A part of a row is a whole 128-byte packet on the link.
_HOPPER = {
    2: (GemmTile(128, 256, 64, 8, 4, part=64), GemmTile(64, 128, 64, 4, 6, part=64)),
    4: (GemmTile(128, 64, 32, 8, 3, part=32),),
}
_PORTABLE = {
    2: (GemmTile(128, 128, 32, 8, 4, part=64), GemmTile(64, 64, 64, 8, 4, part=64)),
    4: (GemmTile(32, 64, 32, 4, 3, part=32),),
}


def count_tiles(tile: GemmTile, rows: int, columns: Sequence[int]) -> int:
    return ceil_div(rows, tile.rows) * sum(ceil_div(size, tile.columns) for size in columns)


def _candidates(
    target: Target, dtype: torch.dtype, rows: int, columns: Sequence[int], depth: int
) -> list[GemmTile]:
    if target.is_cpu:
        height, width, step = (min(MAX_TILE_ROWS, block_covering(n)) for n in (rows, max(columns), depth))
        return [GemmTile(height, width, step, warps=1, stages=1, part=width)]
    tiles = list((_HOPPER if target.is_hopper else _PORTABLE)[dtype.itemsize])
    if target.amd_architecture:
        tiles = [replace(tile, stages=2) for tile in tiles]
    fills_the_gpu = 2 * count_tiles(tiles[0], rows, columns) > target.multiprocessors
    return tiles if fills_the_gpu else tiles[::-1]


def choose_tile(
    runner: Runner, kernel: str, dtype: torch.dtype, ranks: int, rows: int, columns: Sequence[int], depth: int
) -> GemmTile:
    """For results of `ranks * rows` by each of `columns`."""
    problem: dict[str, int | str] = {"ranks": ranks, "rows": rows, "columns": sum(columns), "depth": depth}
    problem["dtype"] = str(dtype).removeprefix("torch.")
    return runner.choose(kernel, problem, _candidates(runner.target, dtype, ranks * rows, columns, depth))


def gemm_arguments(tile: GemmTile, dtype: torch.dtype, rows: int, target: Target) -> dict[str, Any]:
    """A band is no higher than one rank's `rows`, so that the ranks are visited one after another."""
    arguments = tile.arguments(dtype, target)
    return {"band": max(1, min(arguments.pop("BAND"), rows // tile.rows)), **arguments}


def streaming_block(target: Target, elements: int, dtype: torch.dtype) -> int:
    """The elements that a program moves or sums in a step."""
    return min(2**15, block_covering(elements)) if target.is_cpu else 2**13 // dtype.itemsize


def waiting_programs(target: Target, peers: Peers, items: int) -> int:
    """The grid of a kernel that waits for its peers, which leaves some multiprocessors free."""
    return min(items, target.multiprocessors - min(peers.spare_multiprocessors, target.multiprocessors // 4))
