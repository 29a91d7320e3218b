"""Backward, from `hidden` alone. Its first product gathers grad_y, and multiplies it by w_out.

A score's gradient is <grad_y, the expert's output>, and those outputs are not saved. But it also equals
<grad_y @ w_out, activation> + <grad_y, b_out>, and the epilogue has both factors of the first term at hand
(Guo et al., "SonicMoE", 2025). Each tile stores its share of that term, and a last launch adds them in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div, readable, writable
from ..projection.main_loop import named
from ..runtime import Runner
from ..tile_access import column_parts, gather_tile, load_tile, store_tile
from .activation import Activation, activate_with_slopes
from .combine import find_rows, launch_combine, streaming_tile
from .groups import (
    Routing,
    accumulate_gathered,
    find_corner,
    find_expert,
    grouped_grid,
    load_slots,
    ragged,
    until,
)
from .packing import dense_parts, even_and_odd_columns


@triton.jit
def _load_hidden(
    gate: tl.tuple,
    up: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    PART: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    if INTERLEAVED:
        saved: tl.tuple = (load_tile(until(gate, end), (), row, 2 * column, ROWS, 2 * PART),)
    else:
        saved = (load_tile(until(gate, end), (), row, column, ROWS, PART),)
        if up is not None:
            saved += (load_tile(until(up, end), (), row, column, ROWS, PART),)
    return saved


@triton.jit
def _widened(tiles: tl.tuple) -> tl.tuple:
    first = tiles[0].to(tl.float32)
    return (first,) if len(tiles) == 1 else (first, tiles[len(tiles) - 1].to(tl.float32))


@triton.jit(do_not_specialize=["experts", "steps"])
def experts_backward_kernel(
    grad_y: tl.tuple,
    w_out: tl.tensor_descriptor,
    scores: tl.tensor,
    gate: tl.tuple,
    up: tl.tuple,
    grad_gate: tl.tuple,
    grad_up: tl.tuple,
    weighted: tl.tuple,
    shares: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    steps: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    LOAD_AHEAD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    """If `INTERLEAVED`, then `gate` and `grad_gate` take in the up projection too."""
    expert, index = find_expert(offsets, experts, features, ROWS, COLUMNS, EXPERTS)
    if expert == EXPERTS:
        return
    row, column, end = find_corner(offsets, expert, index, features, ROWS, COLUMNS, BAND)
    slots, present = load_slots(order, row, end, ROWS)
    totals, tokens = (tl.zeros((ROWS, COLUMNS), tl.float32),), slots // CHOICES
    totals = accumulate_gathered(
        totals, grad_y, tokens, present, (w_out,), expert, column, steps, DEPTH, TRANSPOSED, PRECISION
    )
    slots, present = load_slots(order, row, end, ROWS)  # again, or they would hold registers during the loop
    score = tl.load(scores + slots, mask=present, other=0.0).to(tl.float32)[:, None]
    parts, share = column_parts(totals[0], PART), tl.zeros((ROWS,), tl.float32)
    if LOAD_AHEAD:
        ahead = _load_hidden(gate, up, row, column, end, ROWS, PART, INTERLEAVED)
    for part in tl.static_range(COLUMNS // PART):
        start = column + part * PART
        saved = ahead if LOAD_AHEAD else _load_hidden(gate, up, row, start, end, ROWS, PART, INTERLEAVED)
        hidden = _widened(even_and_odd_columns(saved[0]) if INTERLEAVED else saved)
        value, slopes = activate_with_slopes(hidden, FUNCTION, ALPHA, LIMIT, SHIFT)
        share += tl.sum(parts[part] * value, 1)
        store_tile(until(weighted, end), (), row, start, score * value)
        if LOAD_AHEAD and part + 1 < COLUMNS // PART:
            ahead = _load_hidden(gate, up, row, start + PART, end, ROWS, PART, INTERLEAVED)
        grad = score * parts[part]
        if INTERLEAVED:
            both = tl.interleave(grad * slopes[0], grad * slopes[1])
            store_tile(until(grad_gate, end), (), row, 2 * start, both)
        else:
            store_tile(until(grad_gate, end), (), row, start, grad * slopes[0])
            if up is not None:
                store_tile(until(grad_up, end), (), row, start, grad * slopes[1])
    rows = row + tl.arange(0, ROWS)
    tl.store(shares + rows.to(tl.int64) * tl.cdiv(features, COLUMNS) + column // COLUMNS, share, rows < end)


@triton.jit(do_not_specialize=["experts", "count", "column_tiles"])
def experts_scores_kernel(
    shares: tl.tensor,
    grad_y: tl.tuple,
    b_out: tl.tuple,
    grad_scores: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    count: tl.tensor,
    column_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, present = find_rows(places, order, slots, slots < count, tl.load(offsets + experts - 1))
    sums = tl.zeros((ROWS,), tl.float32)
    for tile in range(column_tiles):
        sums += tl.load(shares + rows.to(tl.int64) * column_tiles + tile, mask=present, other=0.0)
    if b_out is not None:
        every = tl.arange(0, EXPERTS)[None, :]
        has_ended = (every < experts) & (tl.load(offsets + every, mask=every < experts) <= rows[:, None])
        expert, terms = tl.sum(has_ended.to(tl.int32), 1), tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(grad_y[2], COLUMNS)):
            grad = gather_tile(grad_y, slots // CHOICES, present, step * COLUMNS, COLUMNS).to(tl.float32)
            terms += grad * gather_tile(b_out, expert, present, step * COLUMNS, COLUMNS).to(tl.float32)
        sums += tl.sum(terms, 1)
    tl.store(grad_scores + slots, sums.to(grad_scores.dtype.element_ty), mask=slots < count)


def backward_outputs(
    grad_y: Tensor, hidden: Tensor, scores: Tensor, w_in: Tensor, w_out: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """grad_x, grad_scores, grad_hidden and weighted."""
    return (
        grad_y.new_empty((grad_y.shape[0], w_in.shape[2])),
        scores.new_empty(scores.shape),
        hidden.new_empty(hidden.shape),
        hidden.new_empty((hidden.shape[0], w_out.shape[2])),
    )


def launch_backward(
    runner: Runner,
    grad_y: Tensor,
    hidden: Tensor,
    scores: Tensor,
    order: Tensor,
    offsets: Tensor,
    w_in: Tensor,
    w_up: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    packing: str,
    function: str,
    alpha: float,
    limit: float | None,
    shift: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, scores and hidden. Then each row's activation times its score."""
    grad_x, grad_scores, grad_hidden, weighted = results = backward_outputs(
        grad_y, hidden, scores, w_in, w_out
    )
    routing = Routing.of(order, offsets, scores.shape[1])
    if not routing.busy_experts or not scores.numel():
        return grad_x.zero_(), grad_scores.zero_(), grad_hidden, weighted
    grad_y = readable(grad_y)
    grid = grouped_grid(runner, "experts_backward", "row_sums", routing, [w_out], packing=packing)
    column_tiles = ceil_div(w_out.shape[2], grid.tile.columns)
    shares = hidden.new_empty((routing.rows, column_tiles), dtype=torch.float32)
    with writable(weighted, *dense_parts(grad_hidden, packing)) as written:
        runner.launch(
            experts_backward_kernel,
            grid.programs,
            grad_y=ragged(grad_y),
            w_out=grid.weights[0],
            scores=scores.contiguous(),
            **named(("gate", "up"), [ragged(readable(part)) for part in dense_parts(hidden, packing)]),
            **named(("weighted", "grad_gate", "grad_up"), [ragged(result) for result in written]),
            shares=shares,
            CHOICES=routing.choices,
            LOAD_AHEAD=grid.tile.columns > 128,  # a narrower tile has a second program to hide its waits
            INTERLEAVED=packing == "interleaved",
            **Activation(function, alpha, limit, shift).arguments(),
            **grid.arguments,
        )
    weights = [w_in] if w_up is None else [w_in, w_up]
    places = launch_combine(runner, routing, grad_hidden.chunk(len(weights), 1), weights, None, None, grad_x)
    _launch_scores(runner, routing, shares, grad_y, b_out, places, grad_scores)
    return results


def _launch_scores(
    runner: Runner,
    routing: Routing,
    shares: Tensor,
    grad_y: Tensor,
    b_out: Tensor | None,
    places: Tensor,
    grad_scores: Tensor,
) -> None:
    count = grad_scores.numel()
    tile = streaming_tile(runner.target, count, grad_y.shape[1])
    if b_out is None and not runner.target.is_cpu:
        tile |= {"ROWS": 64, "num_warps": 2}  # a slot then reads only a few numbers
    runner.launch(
        experts_scores_kernel,
        ceil_div(count, tile["ROWS"]),
        shares=shares,
        grad_y=ragged(grad_y),
        b_out=None if b_out is None else ragged(readable(b_out)),
        grad_scores=grad_scores,
        places=places,
        count=count,
        column_tiles=shares.shape[1],
        CHOICES=routing.choices,
        **routing.arguments(),
        **tile,
    )
