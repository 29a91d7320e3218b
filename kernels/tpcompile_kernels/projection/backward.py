"""The input and weight gradients of projections that share an input.

Neither is persistent. They run beside collectives, which hold some multiprocessors, and a fixed
share of tiles for each multiprocessor would wait for those.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div, tiled, writable
from ..runtime import Runner
from ..tile_access import banded_order, store_parts, tile_corner
from .main_loop import accumulate, count_tiles, factor, locate, numbered, pick, stored_transposed
from .tiles import Gemm, choose_grid


@triton.jit(do_not_specialize=["tokens", "width"])
def projection_backward_input_kernel(
    grad0: tl.tensor_descriptor,
    grad1: tl.tensor_descriptor,
    grad2: tl.tensor_descriptor,
    weight0: tl.tensor_descriptor,
    weight1: tl.tensor_descriptor,
    weight2: tl.tensor_descriptor,
    grad_x: tl.tensor_descriptor,
    steps: tl.tuple,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), tokens, width, ROWS, COLUMNS, BAND)
    totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
    # One loop each: on Blackwell, Triton miscompiles a loop with two products into one accumulator.
    for index in tl.static_range(len(steps)):
        grad = grad0 if index == 0 else grad1 if index == 1 else grad2
        weight = weight0 if index == 0 else weight1 if index == 1 else weight2
        totals = accumulate(
            totals, grad, (weight,), row, column, 0, steps[index], DEPTH, False, TRANSPOSED, PRECISION
        )
    store_parts(grad_x, row, column, totals[0], PART)


@triton.jit(do_not_specialize=["steps", "width"])
def projection_backward_weight_kernel(
    grad0: tl.tensor_descriptor,
    grad1: tl.tensor_descriptor,
    grad2: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    result0: tl.tensor_descriptor,
    result1: tl.tensor_descriptor,
    result2: tl.tensor_descriptor,
    features: tl.tuple,
    steps: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row_tiles, column_tiles = count_tiles(features, ROWS), tl.cdiv(width, COLUMNS)
    row_tile, column_tile = banded_order(tl.program_id(0), row_tiles, column_tiles, BAND)
    which, row = locate(row_tile, features, ROWS)
    grad, column = pick(which, grad0, grad1, grad2), column_tile * COLUMNS
    totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
    totals = accumulate(totals, grad, (x,), row, column, 0, steps, DEPTH, True, False, PRECISION)
    store_parts(pick(which, result0, result1, result2), row, column, totals[0], PART)


def backward_input_output(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    return grads[0].new_empty((grads[0].shape[0], weights[0].shape[1]))


def backward_weight_outputs(grads: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    return [x.new_empty((grad.shape[1], x.shape[1])) for grad in grads]


def launch_backward_input(runner: Runner, grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The sum of grads[i] @ weights[i], rounded once."""
    grad_x = backward_input_output(grads, weights)
    kept = [index for index, weight in enumerate(weights) if weight.shape[0] > 0]
    if grad_x.numel() == 0 or not kept:
        return grad_x.zero_()
    grads, weights = [grads[index] for index in kept], [weights[index] for index in kept]
    target, (tokens, width), transposed = runner.target, grad_x.shape, stored_transposed(weights[0])
    gemm = Gemm("gradient", grad_x.dtype, [tokens], [width], sum(map(len, weights)), transposed)
    grid = choose_grid(runner, "projection_backward_input", gemm)
    tile = grid.tile
    with writable(grad_x) as (written,):
        runner.launch(
            projection_backward_input_kernel,
            grid.programs,
            **numbered("grad", [factor(grad, tile.rows, tile.depth, target) for grad in grads]),
            **numbered("weight", [factor(w, tile.depth, tile.columns, target, transposed) for w in weights]),
            grad_x=tiled(written, tile.rows, tile.part, target),
            steps=tuple(ceil_div(weight.shape[0], tile.depth) for weight in weights),
            tokens=tokens,
            width=width,
            TRANSPOSED=transposed,
            **tile.arguments(grad_x.dtype, target),
        )
    return grad_x


def launch_backward_weight(runner: Runner, grads: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    """Each grads[i].T @ x."""
    results = backward_weight_outputs(grads, x)
    kept = [index for index, grad in enumerate(grads) if grad.shape[1] > 0]
    if x.numel() == 0 or not kept:
        return [result.zero_() for result in results]
    grads = [grads[index] for index in kept]
    target, (tokens, width), features = runner.target, x.shape, tuple(grad.shape[1] for grad in grads)
    grid = choose_grid(
        runner, "projection_backward_weight", Gemm("gradient", x.dtype, features, [width], tokens)
    )
    tile = grid.tile
    with writable(*(results[index] for index in kept)) as written:
        runner.launch(
            projection_backward_weight_kernel,
            grid.programs,
            **numbered("grad", [factor(grad.T, tile.rows, tile.depth, target, True) for grad in grads]),
            x=factor(x, tile.depth, tile.columns, target),
            **numbered("result", [tiled(result, tile.rows, tile.part, target) for result in written]),
            features=features,
            steps=grid.steps,
            width=width,
            **tile.arguments(x.dtype, target),
        )
    return results
