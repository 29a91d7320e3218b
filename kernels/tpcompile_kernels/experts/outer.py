"""The gradient of the experts' weights: a product along each expert's rows, which gathers its tokens.

Both factors come through pointers. The copy engine cannot gather, and it would read on into the rows of the
next expert, where one infinity would spoil this expert's result.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import readable, tiled, writable
from ..projection.tiles import Gemm, choose_grid
from ..runtime import Runner
from ..tile_access import at_least_once, column_parts, gather_tile, load_tile, store_tile, tile_corner
from .groups import Routing, load_slots, ragged, rows_of, until


@triton.jit(do_not_specialize=["height", "width"])
def experts_outer_kernel(
    rows: tl.tuple,
    tokens: tl.tuple,
    result: tl.tensor_descriptor,
    order: tl.tensor,
    offsets: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tiles = tl.cdiv(height, ROWS) * tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // tiles
    top, column = tile_corner(tl.program_id(0) % tiles, height, width, ROWS, COLUMNS, BAND)
    start, end = rows_of(offsets, expert, expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Slots are loaded a step ahead. Otherwise Triton spends half of the pipeline's stages on them.
    slots, _ = load_slots(order, start, end, DEPTH)
    for step in tl.range(0, at_least_once(tl.cdiv(end - start, DEPTH))):
        row = start + step * DEPTH
        present = row + tl.arange(0, DEPTH) < end
        if TRANSPOSED:
            left = gather_tile(tokens, slots // CHOICES, present, top, ROWS)
            right = load_tile(until(rows, end), (), row, column, DEPTH, COLUMNS)
        else:
            left = load_tile(until(rows, end), (), row, top, DEPTH, ROWS)
            right = gather_tile(tokens, slots // CHOICES, present, column, COLUMNS)
        slots, _ = load_slots(order, row + DEPTH, end, DEPTH)
        total = tl.dot(left.T, right, total, input_precision=PRECISION)
    parts = column_parts(total, PART)
    for part in tl.static_range(COLUMNS // PART):
        store_tile(result, (expert,), top, column + part * PART, parts[part])


def outer_output(rows: Tensor, tokens: Tensor, offsets: Tensor, transposed: bool) -> Tensor:
    sides = (tokens.shape[1], rows.shape[1]) if transposed else (rows.shape[1], tokens.shape[1])
    return rows.new_empty((offsets.shape[0], *sides))


def launch_outer(
    runner: Runner,
    rows: Tensor,
    tokens: Tensor,
    order: Tensor,
    offsets: Tensor,
    choices: int,
    transposed: bool,
) -> Tensor:
    """For each expert, the sum of the outer products of its `rows` with their `tokens`, or its transpose."""
    result, routing = outer_output(rows, tokens, offsets, transposed), Routing.of(order, offsets, choices)
    if not (result.numel() and rows.numel() and tokens.numel()):
        return result.zero_()
    target, (experts, height, width) = runner.target, result.shape
    gemm = Gemm(
        "gradient", rows.dtype, [height] * experts, [width], routing.usual_rows, transposed, may_split=False
    )
    grid = choose_grid(runner, "experts_outer", gemm, experts=experts)
    with writable(result) as (written,):
        runner.launch(
            experts_outer_kernel,
            grid.programs,
            rows=ragged(readable(rows)),
            tokens=ragged(readable(tokens)),
            result=tiled(written, grid.tile.rows, grid.tile.part, target),
            order=routing.order,
            offsets=routing.offsets,
            height=height,
            width=width,
            CHOICES=choices,
            TRANSPOSED=transposed,
            **grid.tile.arguments(rows.dtype, target),
        )
    return result
