"""What the GEMMs' epilogues share.

An accumulator fills half of a thread's registers. An epilogue therefore takes it apart by columns,
which only renames registers, and finishes one part at a time.
"""

import triton
import triton.language as tl

from tpcompile_kernels.tile_access import store_tile


@triton.jit
def column_parts(tile: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    """From left to right, each `PART` columns wide."""
    if tile.shape[1] == PART:
        parts = (tile,)
    else:
        left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        parts = column_parts(left, PART) + column_parts(right, PART)
    return parts


@triton.jit
def store_parts(
    operand: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, tile: tl.tensor, PART: tl.constexpr
) -> None:
    parts = column_parts(tile, PART)
    for index in tl.static_range(len(parts)):
        store_tile(operand, (), row, column + index * PART, parts[index])


@triton.jit
def add_bias(part: tl.tensor, bias: tl.tensor, columns: tl.tensor, features: tl.tensor) -> tl.tensor:
    """`bias` may be None."""
    if bias is not None:
        part += tl.load(bias + columns, mask=columns < features, other=0.0).to(tl.float32)[None, :]
    return part
