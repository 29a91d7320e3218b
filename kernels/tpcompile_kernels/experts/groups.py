"""The grid of a grouped product, in which each expert has its own rows and its own weight.

Only the device knows how many rows an expert has. So the host launches enough programs for any routing,
each program works out its tile from `offsets`, and those that are left over end at once. No tile is shared
between two experts. With tiles of 4 rows, the offsets (5, 5, 7) make the tiles 0:4 and 4:5 for expert 0,
none for expert 1, and 5:7 for expert 2.

The grids are not persistent, since collectives that run beside them hold some multiprocessors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..operands import addressed, block_covering, ceil_div
from ..projection.main_loop import add_products, factor, stored_transposed
from ..projection.tiles import MAX_SKINNY_TOKENS, Gemm, GemmKind, GemmTile, choose_grid
from ..runtime import Runner
from ..tile_access import at_least_once, banded_order, gather_tile

MAX_EXPERTS = 4096  # a program holds all of `offsets`


class Routing(NamedTuple):
    """Row r belongs to the slot `order[r]`, which is `token * choices + choice`."""

    order: Tensor
    offsets: Tensor  # where each expert's rows end
    choices: int

    @staticmethod
    def of(order: Tensor, offsets: Tensor, choices: int) -> "Routing":
        return Routing(order.contiguous(), offsets.contiguous(), choices)

    @property
    def rows(self) -> int:
        """With those past the last offset, which do not count."""
        return self.order.shape[0]

    @property
    def experts(self) -> int:
        return self.offsets.shape[0]

    @property
    def busy_experts(self) -> int:
        """The most that can have a row."""
        return min(self.rows, self.experts)

    @property
    def usual_rows(self) -> int:
        """Of a busy expert, if the routing is even."""
        return ceil_div(self.rows, self.busy_experts)

    def arguments(self) -> dict[str, Any]:
        return {
            "order": self.order,
            "offsets": self.offsets,
            "experts": self.experts,
            "EXPERTS": block_covering(self.experts),
        }


class GroupedGrid(NamedTuple):
    tile: GemmTile
    programs: int
    weights: list[Any]  # as kernel arguments
    arguments: dict[str, Any]  # the others that all grouped kernels take


def grouped_grid(
    runner: Runner,
    kernel: str,
    kind: GemmKind,
    routing: Routing,
    weights: Sequence[Tensor],
    **variant: Any,
) -> GroupedGrid:
    """For the product of each expert's rows with its matrix in `weights`, which are `[E, depth, columns]`."""
    target, dtype, (_, depth, columns) = runner.target, weights[0].dtype, weights[0].shape
    transposed = stored_transposed(weights[0])
    gemm = Gemm(
        "skinny" if routing.usual_rows <= MAX_SKINNY_TOKENS else kind,
        dtype,
        [routing.usual_rows] * routing.busy_experts,
        [columns],
        depth,
        transposed,
        accumulators=2 if kind == "gated" else 1,
        may_persist=False,
        may_split=False,
    )
    grid = choose_grid(runner, kernel, gemm, experts=routing.busy_experts, **variant)
    tile = grid.tile
    # The worst routing gives each busy expert a last tile of one row.
    row_tiles = routing.busy_experts + (routing.rows - routing.busy_experts) // tile.rows
    return GroupedGrid(
        tile,
        row_tiles * ceil_div(columns, tile.columns),
        [factor(weight, tile.depth, tile.columns, target, transposed) for weight in weights],
        {
            "features": columns,
            "steps": grid.steps,
            "TRANSPOSED": transposed,
            **routing.arguments(),
            **tile.arguments(dtype, target),
        },
    )


def ragged(matrix: Tensor) -> tuple[Any, ...]:
    """As `addressed`, for a matrix that a kernel gathers from or cuts with `until`.

    The number of rows may change with every call. It is left out, or Triton would specialize on it.
    """
    pointer, _, *others = addressed(matrix)
    return pointer, 0, *others


@triton.jit
def rows_of(offsets: tl.tensor, expert: tl.tensor, experts: tl.tensor) -> tl.tuple:
    """Where the rows of one or several experts start and end. Those past the last expert have none."""
    start = tl.load(offsets + expert - 1, mask=(expert > 0) & (expert < experts), other=0)
    return start, tl.load(offsets + expert, mask=expert < experts, other=0)


@triton.jit
def find_expert(
    offsets: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tl.tuple:
    """This program's expert, and which of its tiles. A program that is left over gets `EXPERTS`."""
    starts, ends = rows_of(offsets, tl.arange(0, EXPERTS), experts)
    tiles = tl.cdiv(ends - starts, ROWS) * tl.cdiv(features, COLUMNS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    return tl.sum(is_earlier.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))


@triton.jit
def find_corner(
    offsets: tl.tensor,
    expert: tl.tensor,
    index: tl.tensor,
    features: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tuple:
    """The first row and column of an expert's `index`th tile, and where the expert's rows end."""
    start, end = rows_of(offsets, expert, expert + 1)
    row, column = banded_order(index, tl.cdiv(end - start, ROWS), tl.cdiv(features, COLUMNS), BAND)
    return start + row * ROWS, column * COLUMNS, end


@triton.jit
def load_slots(order: tl.tensor, row: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The slots of a tile's rows, and which of the rows lie before `end`."""
    rows = row + tl.arange(0, ROWS)
    return tl.load(order + rows, mask=rows < end, other=0), rows < end


@triton.jit
def until(operand: tl.tuple, end: tl.tensor) -> tl.tuple:
    """A matrix without its rows from `end` on, which are another expert's."""
    return operand[0], end, operand[2], operand[3]


@triton.jit
def accumulate_gathered(
    totals: tl.tuple,
    matrix: tl.tuple,
    tokens: tl.tensor,
    present: tl.tensor,
    weights: tl.tuple,
    expert: tl.tensor,
    column: tl.tensor,
    steps: tl.tensor,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Adds a tile of `matrix[tokens] @ weights[i][expert]` to each `totals[i]`."""
    for step in tl.range(0, at_least_once(steps)):
        left = gather_tile(matrix, tokens, present, step * DEPTH, DEPTH)
        totals = add_products(totals, left, weights, (expert,), step * DEPTH, column, TRANSPOSED, PRECISION)
    return totals
