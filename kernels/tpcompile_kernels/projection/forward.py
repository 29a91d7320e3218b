"""Up to three projections of one x. Their column tiles follow each other in one grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..operands import padded_empty, tiled, writable
from ..runtime import Runner
from ..tile_access import add_bias, banded_order, column_parts, store_tile
from .finish import empty_partials, launch_finish
from .main_loop import (
    accumulate,
    count_tiles,
    element,
    factor,
    locate,
    numbered,
    pick,
    stored_transposed,
    turns,
)
from .rotary import Rotary, load_angles, rotary_arguments, rotate, swap_columns
from .tiles import MAX_SKINNY_TOKENS, Gemm, GemmGrid, GemmKind, choose_grid


@triton.jit(do_not_specialize=["tokens", "steps", "period", "rotated"])
def projection_kernel(
    x: tl.tensor_descriptor,
    weight0: tl.tensor_descriptor,
    weight1: tl.tensor_descriptor,
    weight2: tl.tensor_descriptor,
    result0: tl.tensor_descriptor,
    result1: tl.tensor_descriptor,
    result2: tl.tensor_descriptor,
    biases: tl.tuple,
    bias_sizes: tl.tuple,
    features: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    period: tl.tensor,
    rotated: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    PERSISTENT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD: tl.constexpr,
    ROTARY: tl.constexpr,
    DISTANCE: tl.constexpr,
    PHASES: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(tokens, ROWS), count_tiles(features, COLUMNS)
    for turn in tl.range(0, turns(row_tiles * column_tiles * splits, PERSISTENT), flatten=PERSISTENT):
        work = tl.program_id(0) + turn * tl.num_programs(0)
        row_tile, column_tile = banded_order(work // splits, row_tiles, column_tiles, BAND)
        row, split = row_tile * ROWS, work % splits
        which, column = locate(column_tile, features, COLUMNS)
        weight = pick(which, weight0, weight1, weight2)
        totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
        totals = accumulate(
            totals, x, (weight,), row, column, split * steps, steps, DEPTH, False, TRANSPOSED, PRECISION
        )

        result = pick(which, result0, result1, result2)
        total = totals[0]
        if biases is not None:
            total = add_bias(
                total, element(which, biases), column + tl.arange(0, COLUMNS), element(which, bias_sizes)
            )
        parts = column_parts(total, PART)
        # Parts that are PHASES apart start at the same column of a head, so they share cos and sin.
        for phase in tl.static_range(PHASES):
            if cos is not None:
                rows, columns = row + tl.arange(0, ROWS), column + phase * PART + tl.arange(0, PART)
                angles = load_angles(cos, sin, period, rows, columns, which < rotated, HEAD, ROTARY)
            for index in tl.static_range(phase, COLUMNS // PART, PHASES):
                part = parts[index]
                if DISTANCE >= PART:
                    part = rotate(part, parts[index ^ (DISTANCE // PART)], angles)
                elif DISTANCE > 0:
                    part = rotate(part, swap_columns(part, DISTANCE), angles)
                store_tile(result, (split,), row, column + index * PART, part)


def _bias_arguments(biases: Sequence[Tensor | None]) -> dict[str, Any]:
    """A projection without a bias borrows another's pointer, and reads none of its elements."""
    some = next((bias for bias in biases if bias is not None), None)
    if some is None:
        return {"biases": None, "bias_sizes": None}
    return {
        "biases": tuple(some if bias is None else bias for bias in biases),
        "bias_sizes": tuple(0 if bias is None else len(bias) for bias in biases),
    }


def launch_products(
    runner: Runner,
    grid: GemmGrid,
    x: Tensor,
    weights: Sequence[Tensor],
    results: Sequence[Tensor],
    biases: Sequence[Tensor | None] = (),
    rotary: Rotary | None = None,
) -> None:
    """Writes `results`, which are aligned and `[splits, M, N]`. Split-K takes no epilogue."""
    target, tile = runner.target, grid.tile
    part, transposed = tile.part, not stored_transposed(weights[0])
    phases = 1 if rotary is None else min(tile.columns, math.lcm(rotary.head_size, part)) // part
    runner.launch(
        projection_kernel,
        grid.programs,
        x=factor(x, tile.rows, tile.depth, target),
        **numbered("weight", [factor(w.T, tile.depth, tile.columns, target, transposed) for w in weights]),
        **numbered("result", [tiled(result, tile.rows, part, target) for result in results]),
        **_bias_arguments(biases),
        features=tuple(weight.shape[0] for weight in weights),
        tokens=x.shape[0],
        splits=grid.splits,
        steps=grid.steps,
        PERSISTENT=tile.persistent,
        TRANSPOSED=transposed,
        PHASES=phases,
        **rotary_arguments(rotary),
        **tile.arguments(x.dtype, target),
    )


def with_nonzero_depth(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    """Pads K = 0 to one column of zeros: a descriptor cannot be empty, and the biases must be added."""
    if x.shape[1] > 0:
        return x, weights
    return x.new_zeros((x.shape[0], 1)), [x.new_zeros((weight.shape[0], 1)) for weight in weights]


def forward_outputs(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[0])) for weight in weights]


def launch_qkv(
    runner: Runner,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    rotary: Rotary | None = None,
) -> list[Tensor]:
    outputs = forward_outputs(x, weights)
    kept = [index for index, result in enumerate(outputs) if result.numel() > 0]
    if not kept:
        return outputs
    if rotary is not None:
        count = sum(index < rotary.count for index in kept)
        rotary = replace(rotary, count=count) if count else None
    x, weights = with_nonzero_depth(x, [weights[index] for index in kept])
    biases = [None if (bias := biases[index]) is None else bias.contiguous() for index in kept]
    results = [outputs[index] for index in kept]
    (tokens, width), features = x.shape, [weight.shape[0] for weight in weights]
    kind: GemmKind = "skinny" if tokens <= MAX_SKINNY_TOKENS else "forward"
    # This epilogue needs the registers that a persistent loop would take.
    crowded = rotary is not None and rotary.cos.dtype != x.dtype and any(b is not None for b in biases)
    grid = choose_grid(
        runner,
        "projection_skinny" if kind == "skinny" else "projection_forward",
        Gemm(
            kind, x.dtype, [tokens], features, width, stored_transposed(weights[0]), may_persist=not crowded
        ),
        min_columns=1 if rotary is None else rotary.min_tile_columns,
        rotary=rotary is not None,
    )
    if grid.splits > 1:
        partials = [empty_partials(result, grid.splits) for result in results]
        launch_products(runner, grid, x, weights, partials)
        launch_finish(runner, partials, biases, rotary, results)
    elif rotary is None or rotary.min_tile_columns <= grid.tile.columns:
        with writable(*(result[None] for result in results)) as written:
            launch_products(runner, grid, x, weights, written, biases, rotary)
    else:
        rotating, others = results[: rotary.count], results[rotary.count :]
        unrotated = [padded_empty(x, (1, *result.shape), x.dtype) for result in rotating]
        with writable(*(result[None] for result in others)) as written:
            launch_products(runner, grid, x, weights, [*unrotated, *written], biases)
        launch_finish(runner, unrotated, [None] * len(rotating), rotary, rotating)
    return outputs
