"""The loop that every GEMM runs, and how a program finds its tile among several tensors.

Triton's launchers take a descriptor only as an argument of its own, so a kernel over up to three
tensors has three parameters for them, of which the last ones may be None.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..operands import is_aligned, readable, tiled
from ..runtime import Target
from ..tile_access import at_least_once, load_tile

MAX_PROJECTIONS = 3


def named(names: Sequence[str], operands: Sequence[Any]) -> dict[str, Any]:
    """Kernel arguments, with None for the names that are left over."""
    return dict(zip_longest(names, operands))


def numbered(name: str, operands: Sequence[Any]) -> dict[str, Any]:
    return named([f"{name}{index}" for index in range(MAX_PROJECTIONS)], operands)


def stored_transposed(weight: Tensor) -> bool:
    """Whether to read `weight` by columns. A staging copy then keeps the order, which is faster."""
    return not is_aligned(weight) and weight.stride(-2) < weight.stride(-1)


def factor(matrix: Tensor, rows: int, columns: int, target: Target, transposed: bool = False) -> Any:
    """The argument from which `accumulate` reads tiles of `[rows, columns]`, by columns if `transposed`."""
    if transposed:
        matrix, rows, columns = matrix.mT, columns, rows
    return tiled(readable(matrix), rows, columns, target)


@triton.jit
def described(operand: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor_descriptor:
    """A descriptor made on the device, the only kind that Hopper's warp specialization can divide."""
    return tl.make_tensor_descriptor(operand[0], [operand[1], operand[2]], [operand[3], 1], [ROWS, COLUMNS])


@triton.jit
def _load_factor(
    operand: tl.tensor_descriptor,
    plane: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        tile = load_tile(operand, plane, column, row, COLUMNS, ROWS).T
    else:
        tile = load_tile(operand, plane, row, column, ROWS, COLUMNS)
    return tile


@triton.jit
def add_products(
    totals: tl.tuple,
    left_tile: tl.tensor,
    rights: tl.tuple,
    plane: tl.tuple,
    offset: tl.tensor,
    column: tl.tensor,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """One step of the loop: `left_tile` times the tile at (`offset`, `column`) of each of `rights`."""
    DEPTH: tl.constexpr = left_tile.shape[1]
    COLUMNS: tl.constexpr = totals[0].shape[1]
    right_tiles: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        right_tiles += (_load_factor(rights[index], plane, offset, column, DEPTH, COLUMNS, TRANSPOSED),)
    updated: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        updated += (tl.dot(left_tile, right_tiles[index], totals[index], input_precision=PRECISION),)
    return updated


@triton.jit
def accumulate(
    totals: tl.tuple,
    left: tl.tensor_descriptor,
    rights: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    DEPTH: tl.constexpr,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Adds a tile of `left @ rights[i]` to each `totals[i]`. Steps past the factors' end add zero."""
    for step in tl.range(0, at_least_once(steps)):
        offset = (first_step + step) * DEPTH
        left_tile = _load_factor(left, (), row, offset, totals[0].shape[0], DEPTH, LEFT_TRANSPOSED)
        totals = add_products(totals, left_tile, rights, (), offset, column, RIGHT_TRANSPOSED, PRECISION)
    return totals


@triton.jit
def turns(tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many of `tiles` are this program's. A constant 1 makes the loop over them vanish."""
    return at_least_once(tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))) if PERSISTENT else 1


@triton.jit
def count_tiles(sizes: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """The tiles that cover several tensors of `sizes`. No tile is shared between two of them."""
    count = 0
    for index in tl.static_range(len(sizes)):
        count += tl.cdiv(sizes[index], BLOCK)
    return count


@triton.jit
def locate(tile: tl.tensor, sizes: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Which of those tensors the `tile`th tile lies in, and where in it the tile starts."""
    which, first, end = 0, 0, 0
    for index in tl.static_range(len(sizes) - 1):
        end += tl.cdiv(sizes[index], BLOCK)
        which = tl.where(tile >= end, index + 1, which)
        first = tl.where(tile >= end, end, first)
    return which, (tile - first) * BLOCK


@triton.jit
def element(which: tl.tensor, values: tl.tuple) -> tl.tensor:
    """`values[which]` for an index that is known only at run time."""
    chosen = values[0]
    for index in tl.static_range(1, len(values)):
        chosen = tl.where(which == index, values[index], chosen)
    return chosen


@triton.jit
def _replace_if(condition: tl.tensor, operand: tl.tensor_descriptor, other: tl.tensor_descriptor) -> tl.tuple:
    chosen = operand
    if isinstance(other, tl.tensor_descriptor):
        if condition:
            chosen = other
    elif other is not None:
        chosen = ()
        for index in tl.static_range(len(operand)):
            chosen += (tl.where(condition, other[index], operand[index]),)
    return chosen


@triton.jit
def pick(
    which: tl.tensor, first: tl.tensor_descriptor, second: tl.tensor_descriptor, third: tl.tensor_descriptor
) -> tl.tensor_descriptor:
    """Chooses an operand at run time, so that one copy of the loop serves all three."""
    return _replace_if(which == 2, _replace_if(which == 1, first, second), third)
