"""Chooses tiles for the SwiGLU GEMMs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from tpcompile_kernels.operands import MAX_TILE_ROWS, block_covering, ceil_div
from tpcompile_kernels.precision import matmul_precision
from tpcompile_kernels.runtime import Target

Gemm = Literal["forward", "input", "weight"]


@dataclass(frozen=True)
class GemmTile:
    """A program owns `rows` by `columns` of each result, and sums over `depth` terms in a step."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 8  # rows of tiles that are worked on together

    def count(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def arguments(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "BAND": self.band,
            "PRECISION": matmul_precision(dtype),
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


# By the bytes of an element and the product, from the largest tile to the smallest.
_HOPPER: dict[tuple[int, Gemm], tuple[GemmTile, ...]] = {
    (2, "forward"): (GemmTile(128, 128, 64, 8, 4), GemmTile(128, 64, 64, 8, 5), GemmTile(64, 32, 128, 4, 5)),
    (2, "input"): (GemmTile(128, 256, 64, 8, 4), GemmTile(128, 128, 64, 8, 5), GemmTile(64, 64, 128, 4, 5)),
    (2, "weight"): (GemmTile(128, 128, 64, 8, 4), GemmTile(64, 64, 64, 4, 4)),
    (4, "forward"): (GemmTile(128, 64, 32, 8, 4),),
    (4, "input"): (GemmTile(128, 128, 32, 8, 4),),
    (4, "weight"): (GemmTile(128, 64, 32, 8, 3),),
}

# These fit 99 KiB, the least shared memory of any GPU from sm_80 on.
_PORTABLE: dict[tuple[int, Gemm], tuple[GemmTile, ...]] = {
    (2, "forward"): (GemmTile(128, 64, 32, 8, 4), GemmTile(32, 32, 64, 4, 4)),
    (2, "input"): (GemmTile(128, 128, 32, 4, 4), GemmTile(32, 64, 64, 4, 4)),
    (2, "weight"): (GemmTile(64, 128, 32, 8, 4),),
    (4, "forward"): (GemmTile(32, 32, 32, 4, 4),),
    (4, "input"): (GemmTile(64, 64, 16, 4, 4),),
    (4, "weight"): (GemmTile(32, 64, 32, 4, 3),),
}


def candidate_tiles(target: Target, gemm: Gemm, dtype: torch.dtype) -> tuple[GemmTile, ...]:
    return (_HOPPER if target.is_hopper else _PORTABLE)[dtype.itemsize, gemm]


def choose_tile(
    target: Target, gemm: Gemm, dtype: torch.dtype, rows: int, columns: int, depth: int
) -> GemmTile:
    """The tile for a result of `rows` by `columns`, each element a sum of `depth` terms."""
    if target.is_cpu:
        sides = [min(MAX_TILE_ROWS, block_covering(size)) for size in (rows, columns, depth)]
        return GemmTile(sides[0], sides[1], sides[2], warps=1, stages=1)

    def cost(tile: GemmTile) -> int:
        # The busiest multiprocessor's share of products, and of loads at 32 products an element.
        waves = ceil_div(tile.count(rows, columns), target.multiprocessors)
        return waves * (tile.rows * tile.columns + 32 * (tile.rows + tile.columns))

    return min(candidate_tiles(target, gemm, dtype), key=cost)


@dataclass(frozen=True)
class Span:
    """One program's share of an elementwise kernel."""

    elements: int
    warps: int


def choose_span(target: Target, elements: int) -> Span:
    return Span(min(2**16, block_covering(elements)), warps=1) if target.is_cpu else Span(2048, warps=8)
