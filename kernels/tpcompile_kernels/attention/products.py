"""Products that sum over the head dimension.

A head too wide for the registers is divided into `SLICES` of `WIDTH` columns, and a program owns one
slice of its results. It then reads the other slices again for each product.
"""

import triton
import triton.language as tl

from tpcompile_kernels.tile_access import load_tile


@triton.jit
def row_products(
    left_tile: tl.tensor,
    right_tile: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`left @ right.T` over whole heads. Each is (operand, plane, first row), and a tile is one slice."""
    if SLICES == 1:
        total = tl.dot(left_tile, right_tile.T, input_precision=PRECISION)
    else:
        WIDTH: tl.constexpr = left_tile.shape[1]
        total = tl.zeros((left_tile.shape[0], right_tile.shape[0]), tl.float32)
        for column in tl.range(0, SLICES * WIDTH, WIDTH):
            left_slice = load_tile(left[0], left[1], left[2], column, left_tile.shape[0], WIDTH)
            right_slice = load_tile(right[0], right[1], right[2], column, right_tile.shape[0], WIDTH)
            total = tl.dot(left_slice, right_slice.T, total, input_precision=PRECISION)
    return total
