"""grad_out @ w_down, with the activation's gradient in the epilogue.

The epilogue has gate and up at hand, so it also recomputes hidden, which forward then need not save.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import addressed, readable, tiled, writable
from ..projection.forward import with_nonzero_depth
from ..projection.main_loop import accumulate, factor, stored_transposed
from ..projection.tiles import Gemm, choose_grid
from ..runtime import Runner
from ..tile_access import column_parts, load_tile, store_tile, tile_corner
from .activation import activate


@triton.jit
def _load_saved(
    gate: tl.tuple, up: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    saved: tl.tuple = (load_tile(gate, (), row, column, ROWS, PART),)
    if up is not None:
        saved += (load_tile(up, (), row, column, ROWS, PART),)
    return saved


@triton.jit(do_not_specialize=["tokens", "features", "steps"])
def mlp_backward_kernel(
    grad_out: tl.tensor_descriptor,
    w_down: tl.tensor_descriptor,
    gate: tl.tuple,
    up: tl.tuple,
    grad_gate: tl.tensor_descriptor,
    grad_up: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    tokens: tl.tensor,
    features: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LOAD_AHEAD: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), tokens, features, ROWS, COLUMNS, BAND)
    totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
    totals = accumulate(
        totals, grad_out, (w_down,), row, column, 0, steps, DEPTH, False, TRANSPOSED, PRECISION
    )
    parts = column_parts(totals[0], PART)
    # Outside a loop Triton waits for a descriptor's load at once, so gate and up come through pointers.
    if LOAD_AHEAD:
        ahead = _load_saved(gate, up, row, column, ROWS, PART)
    for index in tl.static_range(COLUMNS // PART):
        start, grad = column + index * PART, parts[index]
        saved = ahead if LOAD_AHEAD else _load_saved(gate, up, row, start, ROWS, PART)
        value, slope = activate(saved[0].to(tl.float32), ACTIVATION)
        if up is not None:
            store_tile(grad_up, (), row, start, grad * value)
            grad *= saved[1].to(tl.float32)
            value *= saved[1].to(tl.float32)
        # Any earlier, these loads make Triton 3.9 spill registers.
        if LOAD_AHEAD and index + 1 < COLUMNS // PART:
            ahead = _load_saved(gate, up, row, start + PART, ROWS, PART)
        store_tile(grad_gate, (), row, start, grad * slope)
        store_tile(hidden, (), row, start, value)


def backward_outputs(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """grad_gate, grad_up and hidden."""
    shape = gate.shape
    return gate.new_empty(shape), gate.new_empty((0,) if up is None else shape), gate.new_empty(shape)


def launch_backward(
    runner: Runner, grad_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of gate and up, given that of hidden @ w_down.T. Then hidden, computed again."""
    grad_gate, grad_up, hidden = results = backward_outputs(gate, up)
    if gate.numel() == 0:
        return results
    grad_out, (weight,) = with_nonzero_depth(grad_out, [w_down.T])
    target, (tokens, features), transposed = runner.target, gate.shape, stored_transposed(weight.T)
    gemm = Gemm("activation", gate.dtype, [tokens], [features], grad_out.shape[1], transposed)
    grid = choose_grid(runner, "mlp_backward", gemm, gated=up is not None)
    tile = grid.tile
    with writable(grad_gate, hidden, *([] if up is None else [grad_up])) as written:
        stores = [tiled(result, tile.rows, tile.part, target) for result in written]
        runner.launch(
            mlp_backward_kernel,
            grid.programs,
            grad_out=factor(grad_out, tile.rows, tile.depth, target),
            w_down=factor(weight.T, tile.depth, tile.columns, target, transposed),
            gate=addressed(readable(gate)),
            up=None if up is None else addressed(readable(up)),
            grad_gate=stores[0],
            hidden=stores[1],
            grad_up=None if up is None else stores[2],
            tokens=tokens,
            features=features,
            steps=grid.steps,
            TRANSPOSED=transposed,
            ACTIVATION=activation,
            LOAD_AHEAD=tile.columns > 128,  # a narrower tile has a second program to hide its waits
            **tile.arguments(gate.dtype, target),
        )
    return results
