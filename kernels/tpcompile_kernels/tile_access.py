"""Device functions that find, load and store tiles, whole or in parts.

An operand comes from `operands.tiled`. It is a tensor descriptor where the GPU has a copy engine,
and elsewhere the tuple (pointer, rows, columns, row stride, strides of the leading dimensions).
`plane` indexes the leading dimensions: `()` for a matrix, `(batch, head)` in attention.
Elements outside the tensor read as zero and are not written.
"""

import triton
import triton.language as tl


@triton.jit
def _whole_vectors(elements: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """Restates a multiple of 16 bytes as a product, from which the compiler infers wide accesses."""
    VECTOR: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
    return elements // VECTOR * VECTOR


@triton.jit
def _addresses(
    operand: tl.tuple,
    plane: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    pointer = operand[0]
    row_stride = _whole_vectors(operand[3], pointer)
    corner = tl.cast(row, tl.int64) * row_stride + column
    for axis in tl.static_range(len(plane)):
        corner += tl.cast(plane[axis], tl.int64) * _whole_vectors(operand[4 + axis], pointer)
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < operand[1] - row) & (columns < _whole_vectors(operand[2] - column, pointer))
    return pointer + corner + (rows * row_stride + columns), inside


@triton.jit
def load_tile(
    operand: tl.tensor_descriptor,
    plane: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if isinstance(operand, tl.tensor_descriptor):
        tile = operand.load(plane + (row, column))
        if len(plane) > 0:
            tile = tile.reshape(ROWS, COLUMNS)
    else:
        addresses, inside = _addresses(operand, plane, row, column, ROWS, COLUMNS)
        tile = tl.load(addresses, mask=inside, other=0.0)
    return tile


@triton.jit
def gather_tile(
    operand: tl.tuple, rows: tl.tensor, present: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A tile of any `rows` of a matrix, through pointers. Rows that are not `present` read as zero."""
    pointer, columns = operand[0], tl.arange(0, COLUMNS)[None, :]
    starts = pointer + rows.to(tl.int64)[:, None] * _whole_vectors(operand[3], pointer)
    inside = present[:, None] & (columns < _whole_vectors(operand[2] - column, pointer))
    return tl.load(starts + (column + columns), mask=inside, other=0.0)


@triton.jit
def store_tile(
    operand: tl.tensor_descriptor, plane: tl.tuple, row: tl.tensor, column: tl.tensor, tile: tl.tensor
) -> None:
    """Rounds `tile` to the operand's dtype."""
    if isinstance(operand, tl.tensor_descriptor):
        operand.store(plane + (row, column), tile.to(operand.dtype).reshape(operand.block_shape))
    else:
        addresses, inside = _addresses(operand, plane, row, column, tile.shape[0], tile.shape[1])
        tl.store(addresses, tile.to(addresses.dtype.element_ty), mask=inside)


@triton.jit
def column_parts(tile: tl.tensor, PART: tl.constexpr) -> tl.tuple:
    """From left to right, each `PART` columns wide.

    An accumulator fills half of a thread's registers. A GEMM's epilogue therefore takes it apart by columns,
    which only renames registers, and finishes one part at a time.
    """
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


@triton.jit
def at_least_once(end: tl.tensor) -> tl.tensor:
    """`end`, which is positive, in a form that proves to the compiler that `range(end)` is not empty.

    A branch that skips the loop can make ptxas wait after every tensor-core instruction inside it.
    """
    return tl.maximum(1, end)


@triton.jit
def banded_order(index: tl.tensor, rows: tl.tensor, columns: tl.tensor, band: tl.tensor) -> tl.tuple:
    """The cell that comes `index`th when a grid is walked in bands of `band` rows, column by column.

    Programs that run at the same time then share a few rows and columns, which stay in L2. With 3 rows,
    2 columns and a band of 2, the order is (0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1).
    """
    top = index // (band * columns) * band
    height = tl.minimum(band, rows - top)
    within = index - top * columns
    return top + within % height, within // height


@triton.jit
def tile_corner(
    index: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tuple:
    """The first row and column of a matrix's `index`th tile in banded order."""
    row, column = banded_order(index, tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS), BAND)
    return row * ROWS, column * COLUMNS
