"""The way back to the tokens: a grouped product of the sorted rows, then a sum over each token's rows.

A token's rows are added in the order of its choices, without atomics, so results are deterministic.
The sum needs each slot's row, which the product writes to `places` in passing. Nothing clears the places of
other ranks' slots, since that would take a launch. Whatever they hold, `order` does not confirm it.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import block_covering, ceil_div, padded_empty, writable
from ..projection.main_loop import add_products, factor, named
from ..runtime import Runner, Target
from ..tile_access import (
    add_bias,
    at_least_once,
    column_parts,
    gather_tile,
    load_tile,
    store_tile,
    tile_corner,
)
from .groups import Routing, find_corner, find_expert, grouped_grid, load_slots, ragged, until


@triton.jit(do_not_specialize=["experts", "steps"])
def experts_product_kernel(
    left0: tl.tensor_descriptor,
    left1: tl.tensor_descriptor,
    weight0: tl.tensor_descriptor,
    weight1: tl.tensor_descriptor,
    bias: tl.tensor,
    result: tl.tuple,
    places: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    steps: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    expert, index = find_expert(offsets, experts, features, ROWS, COLUMNS, EXPERTS)
    if expert == EXPERTS:
        return
    row, column, end = find_corner(offsets, expert, index, features, ROWS, COLUMNS, BAND)
    if column == 0:
        slots, present = load_slots(order, row, end, ROWS)
        tl.store(places + slots, row + tl.arange(0, ROWS), mask=present)
    totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
    for which in tl.static_range(1 if left1 is None else 2):
        left, weights = left0 if which == 0 else left1, (weight0 if which == 0 else weight1,)
        for step in tl.range(0, at_least_once(steps)):
            # Rows past `end` may hold anything. They reach only rows of the result that are not stored.
            tile = load_tile(left, (), row, step * DEPTH, ROWS, DEPTH)
            totals = add_products(
                totals, tile, weights, (expert,), step * DEPTH, column, TRANSPOSED, PRECISION
            )
    if bias is not None:
        bias += expert.to(tl.int64) * features
    parts = column_parts(totals[0], PART)
    for part in tl.static_range(COLUMNS // PART):
        start = column + part * PART
        values = add_bias(parts[part], bias, start + tl.arange(0, PART), features)
        store_tile(until(result, end), (), row, start, values)


@triton.jit
def find_rows(
    places: tl.tensor, order: tl.tensor, slots: tl.tensor, inside: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """The rows of `slots`, and which of the slots are among the first `total` entries of `order`."""
    rows = tl.load(places + slots, mask=inside, other=-1)
    return rows, tl.load(order + rows, mask=(rows >= 0) & (rows < total), other=-1) == slots


@triton.jit(do_not_specialize=["experts", "count"])
def experts_combine_kernel(
    products: tl.tuple,
    scores: tl.tensor,
    result: tl.tuple,
    places: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    count: tl.tensor,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tile_corner(tl.program_id(0), count, result[2], ROWS, COLUMNS, 1)
    tokens, total = token + tl.arange(0, ROWS), tl.load(offsets + experts - 1)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):  # unrolled, so that the loads overlap
        slots = tokens * CHOICES + choice
        rows, present = find_rows(places, order, slots, tokens < count, total)
        addend = gather_tile(products, rows, present, column, COLUMNS).to(tl.float32)
        if scores is not None:
            addend *= tl.load(scores + slots, mask=present, other=0.0).to(tl.float32)[:, None]
        sums += addend
    store_tile(until(result, count), (), token, column, sums)


def streaming_tile(target: Target, rows: int, columns: int) -> dict[str, int]:
    """Small on a GPU, where a few tokens must still spread over many multiprocessors."""
    if target.is_cpu:
        return {"ROWS": min(256, block_covering(rows)), "COLUMNS": min(256, block_covering(columns))}
    return {"ROWS": 2, "COLUMNS": 512, "num_warps": 2 if target.amd_architecture else 4}  # 128 threads


def launch_combine(
    runner: Runner,
    routing: Routing,
    lefts: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: Tensor | None,
    scores: Tensor | None,
    result: Tensor,
) -> Tensor:
    """Writes to `result` each token's sum of `score * (sum of lefts[i][row] @ weights[i][expert] + bias)`.

    Returns the slots' places, for `find_rows`.
    """
    target, (tokens, width) = runner.target, result.shape
    products = padded_empty(result, (routing.rows, width), result.dtype)
    places = result.new_empty(tokens * routing.choices, dtype=torch.int32)
    grid = grouped_grid(runner, "experts_product", "forward", routing, weights)
    runner.launch(
        experts_product_kernel,
        grid.programs,
        **named(("left0", "left1"), [factor(x, grid.tile.rows, grid.tile.depth, target) for x in lefts]),
        **named(("weight0", "weight1"), grid.weights),
        bias=None if bias is None else bias.contiguous(),
        result=ragged(products),
        places=places,
        **grid.arguments,
    )
    tile = streaming_tile(target, tokens, width)
    with writable(result) as (written,):
        runner.launch(
            experts_combine_kernel,
            ceil_div(tokens, tile["ROWS"]) * ceil_div(width, tile["COLUMNS"]),
            products=ragged(products),
            scores=None if scores is None else scores.contiguous(),
            result=ragged(written),
            places=places,
            order=routing.order,
            offsets=routing.offsets,
            experts=routing.experts,
            count=tokens,
            CHOICES=routing.choices,
            **tile,
        )
    return places
