"""The tiles of every GEMM, and the order in which they are offered for a problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ..operands import MAX_TILE_ROWS, block_covering, ceil_div
from ..precision import matmul_precision
from ..runtime import Runner, Target

MAX_SKINNY_TOKENS = 16

GemmKind = Literal["forward", "gated", "skinny", "activation", "row_sums", "gradient"]

# Rough costs in multiply-adds of one multiprocessor. They only order the untuned candidates.
_LOADED_ELEMENT = 48
_SECOND_LAUNCH = 4_000_000


@dataclass(frozen=True)
class GemmTile:
    """A program owns `rows` by `columns` of a result, and advances `depth` along K in a step."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    part: int  # columns that the epilogue holds at a time
    persistent: bool = False  # one program for each multiprocessor, which loads ahead across tiles
    specialized: bool = False  # four more warps only load, and two groups of `warps` share the rows
    fill: int = 0  # split-K is used to give each multiprocessor up to this many programs
    registers: int = 0  # a cap for each thread, which lets two programs share a multiprocessor
    band: int = 8  # rows of tiles that run at the same time, as Triton's GROUP_SIZE_M

    def arguments(self, dtype: torch.dtype, target: Target) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "PART": self.part,
            "BAND": self.band,
            "PRECISION": matmul_precision(dtype, target),
            "num_warps": self.warps,
            "num_stages": self.stages,
            **({"maxnreg": self.registers} if self.registers else {}),
        }


@dataclass(frozen=True)
class Gemm:
    """Results of `rows[i]` by `columns[j]` for every i and j, with K equal to `depth`."""

    kind: GemmKind
    dtype: torch.dtype
    rows: Sequence[int]
    columns: Sequence[int]
    depth: int
    transposed: bool = False  # the weights are stored [K, N]
    accumulators: int = 1
    may_persist: bool = True  # some epilogues do not fit in registers beside a loop over tiles
    may_split: bool = True  # whether the launcher can finish a split-K sum


@dataclass(frozen=True)
class GemmGrid:
    """A GEMM's grid. Each of its `tiles` is summed in `splits` partial sums (split-K) of `steps` steps.

    With split-K there is no epilogue that needs gate and up at once, so each gets tiles of its own.
    """

    tile: GemmTile
    tiles: int
    splits: int
    steps: int
    programs: int


# For 16-bit elements. Of two tiles that cost the same, the earlier is the guess.
_HOPPER: dict[GemmKind, tuple[GemmTile, ...]] = {
    "forward": (
        GemmTile(128, 256, 64, 8, 4, part=32, persistent=True),
        GemmTile(128, 256, 64, 8, 4, part=32),
        GemmTile(128, 128, 64, 4, 3, part=32),
        GemmTile(64, 128, 64, 4, 6, part=64, fill=1),
    ),
    "gated": (
        GemmTile(128, 128, 64, 8, 4, part=64),
        GemmTile(128, 128, 64, 4, 4, part=128, persistent=True, specialized=True),
        GemmTile(128, 64, 64, 4, 3, part=64),
        GemmTile(64, 32, 128, 4, 5, part=32, fill=1),
    ),
    "skinny": (
        GemmTile(16, 32, 256, 4, 5, part=32),
        GemmTile(16, 16, 256, 2, 6, part=16),
        GemmTile(16, 64, 128, 4, 5, part=64, fill=2),
    ),
    "activation": (
        GemmTile(128, 256, 64, 8, 4, part=32),
        GemmTile(128, 128, 64, 8, 3, part=32, registers=128),
        GemmTile(64, 64, 128, 4, 5, part=64),
    ),
    "row_sums": (  # as above, with fewer registers left for a part
        GemmTile(128, 256, 64, 8, 4, part=16),
        GemmTile(128, 128, 64, 8, 3, part=16, registers=128),
        GemmTile(64, 64, 128, 4, 5, part=32),
    ),
    "gradient": (
        GemmTile(128, 256, 64, 8, 4, part=256),
        GemmTile(128, 128, 64, 8, 5, part=128),
        GemmTile(64, 64, 128, 4, 5, part=64),
    ),
}

# These fit 64 KiB on gfx942, and 99 KiB, the least shared memory of any NVIDIA GPU from sm_80 on.
_PORTABLE: dict[GemmKind, tuple[GemmTile, ...]] = {
    "forward": (GemmTile(128, 128, 32, 8, 4, part=32), GemmTile(64, 128, 32, 4, 4, part=32, fill=1)),
    "gated": (GemmTile(128, 64, 32, 8, 4, part=64), GemmTile(64, 32, 64, 4, 4, part=32)),
    "skinny": (GemmTile(16, 32, 128, 4, 4, part=32), GemmTile(16, 64, 64, 4, 4, part=64, fill=2)),
    "activation": (GemmTile(128, 128, 32, 8, 4, part=32), GemmTile(64, 64, 64, 4, 4, part=64)),
    "row_sums": (GemmTile(128, 128, 32, 8, 4, part=32), GemmTile(64, 64, 64, 4, 4, part=32)),
    "gradient": (GemmTile(128, 128, 32, 8, 4, part=64), GemmTile(64, 64, 64, 4, 4, part=64)),
}

_HOPPER_FP32 = GemmTile(128, 64, 32, 8, 4, part=32)
_PORTABLE_FP32 = GemmTile(64, 32, 32, 4, 3, part=32)
_SKINNY_FP32 = GemmTile(16, 32, 64, 4, 3, part=32, fill=2)


def _candidates(target: Target, gemm: Gemm) -> Sequence[GemmTile]:
    if target.is_cpu:
        sizes = (max(gemm.rows), max(gemm.columns), gemm.depth)
        rows, columns, depth = (min(MAX_TILE_ROWS, block_covering(size)) for size in sizes)
        return [GemmTile(rows, columns, depth, warps=1, stages=1, part=columns)]
    if gemm.dtype != torch.float32:
        tiles = (_HOPPER if target.is_hopper else _PORTABLE)[gemm.kind]
    elif gemm.kind == "skinny":
        tiles = (_SKINNY_FP32,)
    else:
        tiles = (_HOPPER_FP32 if target.is_hopper else _PORTABLE_FP32,)
    if target.amd_architecture:  # each further stage would take a buffer of its small shared memory
        return [replace(tile, stages=2) for tile in tiles]
    return [tile for tile in tiles if gemm.may_persist or not tile.persistent]


def _grid_for(target: Target, gemm: Gemm, tile: GemmTile) -> GemmGrid:
    tiles = sum(ceil_div(size, tile.rows) for size in gemm.rows)
    tiles *= sum(ceil_div(size, tile.columns) for size in gemm.columns)
    all_steps = ceil_div(gemm.depth, tile.depth)
    room = tile.fill * target.multiprocessors if gemm.may_split else 0
    steps = ceil_div(all_steps, max(1, room // (tiles * gemm.accumulators)))
    splits = ceil_div(all_steps, steps)
    if splits > 1:
        tiles *= gemm.accumulators
    programs = min(tiles * splits, target.multiprocessors) if tile.persistent else tiles * splits
    return GemmGrid(tile, tiles, splits, steps, programs)


def choose_grid(
    runner: Runner, kernel: str, gemm: Gemm, *, min_columns: int = 1, **variant: int | bool | str
) -> GemmGrid:
    """Has `runner` choose a tile. One narrower than `min_columns` leaves work to a second launch."""
    target = runner.target

    def cost(tile: GemmTile) -> int:
        grid = _grid_for(target, gemm, tile)
        columns = tile.columns * (gemm.accumulators if grid.splits == 1 else 1)
        step = tile.depth * (tile.rows * columns + _LOADED_ELEMENT * (tile.rows + columns))
        busiest = ceil_div(grid.tiles * grid.splits, target.multiprocessors) * grid.steps * step
        return busiest + _SECOND_LAUNCH * (grid.splits > 1 or tile.columns < min_columns)

    problem: dict[str, int | bool | str] = {
        "dtype": str(gemm.dtype).removeprefix("torch."),
        "rows": sum(gemm.rows),
        "columns": sum(gemm.columns),
        "depth": gemm.depth,
        "transposed": gemm.transposed,
        **variant,
    }
    tile = runner.choose(kernel, problem, sorted(_candidates(target, gemm), key=cost))
    return _grid_for(target, gemm, tile)
