"""The MLP's first projections. Each tile of x is loaded once and feeds both accumulators.

When a flattened loop over tiles resets two accumulators, ptxas makes every tensor-core instruction
wait for the one before. So the gated form is persistent only with specialized warps.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..operands import addressed, ceil_div, readable, tiled, writable
from ..projection.finish import empty_partials, finishing_tile, sum_partials
from ..projection.forward import launch_products, with_nonzero_depth
from ..projection.main_loop import accumulate, described, factor, named, stored_transposed, turns
from ..projection.tiles import MAX_SKINNY_TOKENS, Gemm, GemmGrid, GemmKind, choose_grid
from ..runtime import Runner
from ..tile_access import add_bias, column_parts, store_tile, tile_corner
from .activation import activate

Matrices = Sequence[Tensor]

_RESULTS = ("hidden", "saved_gate", "saved_up")


@triton.jit
def _finish(
    sums: tl.tuple,
    biases: tl.tuple,
    hidden: tl.tensor_descriptor,
    saved_gate: tl.tensor_descriptor,
    saved_up: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    features: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """`sums` is (gate,) or (gate, up), before their biases. What is not saved is None."""
    columns = column + tl.arange(0, sums[0].shape[1])
    gate = add_bias(sums[0], biases[0], columns, features)
    if saved_gate is not None:
        store_tile(saved_gate, (), row, column, gate)
    value, _ = activate(gate, ACTIVATION)
    if len(sums) == 2:
        up = add_bias(sums[1], biases[1], columns, features)
        if saved_up is not None:
            store_tile(saved_up, (), row, column, up)
        value *= up
    store_tile(hidden, (), row, column, value)


@triton.jit(do_not_specialize=["tokens", "steps"])
def mlp_forward_kernel(
    x: tl.tensor_descriptor,
    w_gate: tl.tensor_descriptor,
    w_up: tl.tensor_descriptor,
    biases: tl.tuple,
    hidden: tl.tensor_descriptor,
    saved_gate: tl.tensor_descriptor,
    saved_up: tl.tensor_descriptor,
    tokens: tl.tensor,
    features: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    PERSISTENT: tl.constexpr,
    SPECIALIZED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, ROWS) * tl.cdiv(features, COLUMNS)
    if SPECIALIZED:
        x = described(x, ROWS, DEPTH)
        w_gate, w_up = described(w_gate, COLUMNS, DEPTH), described(w_up, COLUMNS, DEPTH)
        hidden = described(hidden, ROWS, PART)
        if saved_gate is not None:
            saved_gate, saved_up = described(saved_gate, ROWS, PART), described(saved_up, ROWS, PART)
    for turn in tl.range(
        0, turns(tiles, PERSISTENT), flatten=PERSISTENT and not SPECIALIZED, warp_specialize=SPECIALIZED
    ):
        work = tl.program_id(0) + turn * tl.num_programs(0)
        row, column = tile_corner(work, tokens, features, ROWS, COLUMNS, BAND)
        zero = tl.zeros((ROWS, COLUMNS), tl.float32)
        totals = (zero,) if w_up is None else (zero, zero)
        weights = (w_gate,) if w_up is None else (w_gate, w_up)
        totals = accumulate(totals, x, weights, row, column, 0, steps, DEPTH, False, TRANSPOSED, PRECISION)
        gates, ups = column_parts(totals[0], PART), column_parts(totals[len(totals) - 1], PART)
        for index in tl.static_range(COLUMNS // PART):
            sums = (gates[index],) if w_up is None else (gates[index], ups[index])
            _finish(
                sums, biases, hidden, saved_gate, saved_up, row, column + index * PART, features, ACTIVATION
            )


@triton.jit(do_not_specialize=["tokens"])
def mlp_finish_kernel(
    partials: tl.tuple,
    biases: tl.tuple,
    hidden: tl.tuple,
    saved_gate: tl.tuple,
    saved_up: tl.tuple,
    tokens: tl.tensor,
    features: tl.tensor,
    pitch: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), tokens, features, ROWS, COLUMNS, 1)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    inside = (rows < tokens)[:, None] & (columns < features)[None, :]
    sums: tl.tuple = ()
    for index in tl.static_range(len(partials)):
        sums += (sum_partials(partials[index], pitch, rows, columns, tokens, inside, SPLITS),)
    _finish(sums, biases, hidden, saved_gate, saved_up, row, column, features, ACTIVATION)


def forward_outputs(
    x: Tensor, w_gate: Tensor, w_up: Tensor | None, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """hidden, gate and up."""
    shape = (x.shape[0], w_gate.shape[0])
    hidden, gate = x.new_empty(shape), x.new_empty(shape if save else (0,))
    return hidden, gate, x.new_empty(shape if save and w_up is not None else (0,))


def launch_forward(
    runner: Runner,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    activation: str,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """activation(gate) * up, or activation(gate) without w_up. Then gate and up, if `save`."""
    gated = w_up is not None
    results = forward_outputs(x, w_gate, w_up, save)
    tokens, features = results[0].shape
    if tokens == 0 or features == 0:
        return results
    x, weights = with_nonzero_depth(x, [w_gate] if w_up is None else [w_gate, w_up])
    biases = tuple(None if bias is None else bias.contiguous() for bias in (b_gate, b_up))
    kind: GemmKind = "skinny" if tokens <= MAX_SKINNY_TOKENS else "gated" if gated else "forward"
    transposed = stored_transposed(weights[0])
    # With biases, Triton can fail to divide a tile among specialized warps, which then all compute all of it.
    may_persist = not gated or (b_gate is None and b_up is None and not transposed)
    grid = choose_grid(
        runner,
        "mlp_skinny" if kind == "skinny" else "mlp_forward",
        Gemm(kind, x.dtype, [tokens], [features], x.shape[1], transposed, len(weights), may_persist),
        gated=gated,
        save=save,
    )
    shared = {"biases": biases, "tokens": tokens, "features": features, "ACTIVATION": activation}
    launch = _launch_unsplit if grid.splits == 1 else _launch_split
    with writable(*results[: 1 + save * len(weights)]) as written:
        launch(runner, grid, x, weights, written, **shared)
    return results


def _launch_unsplit(
    runner: Runner, grid: GemmGrid, x: Tensor, weights: Matrices, results: Matrices, **shared: Any
) -> None:
    target, tile, transposed = runner.target, grid.tile, not stored_transposed(weights[0])
    if tile.specialized:
        factors = [addressed(readable(matrix)) for matrix in (x, *weights)]
        stores = [addressed(result) for result in results]
    else:
        factors = [factor(x, tile.rows, tile.depth, target)]
        factors += [factor(weight.T, tile.depth, tile.columns, target, transposed) for weight in weights]
        stores = [tiled(result, tile.rows, tile.part, target) for result in results]
    runner.launch(
        mlp_forward_kernel,
        grid.programs,
        **named(("x", "w_gate", "w_up"), factors),
        **named(_RESULTS, stores),
        steps=grid.steps,
        PERSISTENT=tile.persistent,
        SPECIALIZED=tile.specialized,
        TRANSPOSED=transposed,
        **shared,
        **tile.arguments(x.dtype, target),
    )


def _launch_split(
    runner: Runner, grid: GemmGrid, x: Tensor, weights: Matrices, results: Matrices, **shared: Any
) -> None:
    tokens, features = x.shape[0], weights[0].shape[0]
    partials = tuple(empty_partials(results[0], grid.splits) for _ in weights)
    launch_products(runner, grid, x, weights, partials)
    tile = finishing_tile(runner.target, tokens, features)
    runner.launch(
        mlp_finish_kernel,
        ceil_div(tokens, tile["ROWS"]) * ceil_div(features, tile["COLUMNS"]),
        partials=partials,
        **named(_RESULTS, [addressed(result) for result in results]),
        pitch=partials[0].shape[2],
        SPLITS=grid.splits,
        **shared,
        **tile,
    )
