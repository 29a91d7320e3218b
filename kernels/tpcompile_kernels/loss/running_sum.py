"""A sum of matrix products that is kept in fp32 and rounded once, in half the extra memory.

Until the last product, a 16-bit result holds the upper 16 bits of each fp32 sum. Only the lower 16
bits need a tensor of their own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div, tiled
from ..projection.main_loop import accumulate, factor, stored_transposed
from ..runtime import Runner
from ..tile_access import load_tile, store_tile, tile_corner
from .chunks import choose_tile


@triton.jit(do_not_specialize=["rows", "columns", "steps", "resumes", "finishes"])
def head_loss_accumulate_kernel(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    result: tl.tensor_descriptor,
    upper: tl.tensor_descriptor,
    lower: tl.tensor_descriptor,
    rows: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    resumes: tl.tensor,
    finishes: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), rows, columns, ROWS, COLUMNS, BAND)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if resumes != 0:
        if lower is None:
            total = load_tile(result, (), row, column, ROWS, COLUMNS)
        else:
            high = load_tile(upper, (), row, column, ROWS, COLUMNS).to(tl.int32) << 16
            low = load_tile(lower, (), row, column, ROWS, COLUMNS).to(tl.int32) & 0xFFFF
            total = (high | low).to(tl.float32, bitcast=True)
    total = accumulate(
        (total,), left, (right,), row, column, 0, steps, DEPTH, LEFT_TRANSPOSED, RIGHT_TRANSPOSED, PRECISION
    )[0]
    if lower is None or finishes != 0:
        store_tile(result, (), row, column, total)
    else:
        bits = total.to(tl.int32, bitcast=True)
        store_tile(upper, (), row, column, bits >> 16)
        store_tile(lower, (), row, column, bits)


class RunningSum:
    """Leaves the sum of `count` products in `result`, which is aligned. `depth` is a typical product's."""

    def __init__(self, runner: Runner, result: Tensor, count: int, depth: int) -> None:
        self._runner, self._result, self._count, self._added = runner, result, count, 0
        self._lower = torch.empty_like(result, dtype=torch.int16) if result.element_size() == 2 else None
        rows, columns = result.shape
        self._tile = choose_tile(runner, "head_loss_accumulate", result.dtype, rows, columns, depth)

    def _tiled(self, tensor: Tensor) -> Any:
        return tiled(tensor, self._tile.rows, self._tile.columns, self._runner.target)

    def add(self, left: Tensor, right: Tensor) -> None:
        tile, target, result = self._tile, self._runner.target, self._result
        rows, columns = result.shape
        left_transposed, right_transposed = stored_transposed(left), stored_transposed(right)
        self._added += 1
        self._runner.launch(
            head_loss_accumulate_kernel,
            ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),
            left=factor(left, tile.rows, tile.depth, target, left_transposed),
            right=factor(right, tile.depth, tile.columns, target, right_transposed),
            result=self._tiled(result),
            upper=None if self._lower is None else self._tiled(result.view(torch.int16)),
            lower=None if self._lower is None else self._tiled(self._lower),
            rows=rows,
            columns=columns,
            steps=ceil_div(right.shape[0], tile.depth),
            resumes=int(self._added > 1),
            finishes=int(self._added == self._count),
            LEFT_TRANSPOSED=left_transposed,
            RIGHT_TRANSPOSED=right_transposed,
            **{name: value for name, value in tile.arguments(result.dtype, target).items() if name != "PART"},
        )
