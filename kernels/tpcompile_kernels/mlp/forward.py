"""SwiGLU forward. Each tile of x is loaded once and feeds the accumulators of both projections.

It is not persistent: when a flattened loop over tiles resets two accumulators, ptxas makes every
tensor-core instruction wait for the one before.
"""

import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.mlp.outputs import forward_outputs
from tpcompile_kernels.mlp.tiles import choose_tile
from tpcompile_kernels.mlp.weights import load_weight, weight_arguments
from tpcompile_kernels.operands import readable, tiled, writable
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.tile_access import at_least_once, load_tile, store_tile, tile_corner


@triton.jit
def _initial_total(
    bias: tl.tensor, column: tl.tensor, features: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Added after the loop, the biases would need registers beside both accumulators."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        columns = column + tl.arange(0, COLUMNS)
        total += tl.load(bias + columns, mask=columns < features, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["tokens", "width"])
def swiglu_forward_kernel(
    x: tl.tensor_descriptor,
    w_gate: tl.tensor_descriptor,
    w_up: tl.tensor_descriptor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    hidden: tl.tensor_descriptor,
    saved_gate: tl.tensor_descriptor,
    saved_up: tl.tensor_descriptor,
    tokens: tl.tensor,
    features: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), tokens, features, ROWS, COLUMNS, BAND)
    gate = _initial_total(b_gate, column, features, ROWS, COLUMNS)
    up = _initial_total(b_up, column, features, ROWS, COLUMNS)
    for term in tl.range(0, at_least_once(width), DEPTH):
        x_tile = load_tile(x, (), row, term, ROWS, DEPTH)
        gate_tile = load_weight(w_gate, term, column, DEPTH, COLUMNS, TRANSPOSED)
        up_tile = load_weight(w_up, term, column, DEPTH, COLUMNS, TRANSPOSED)
        gate = tl.dot(x_tile, gate_tile, gate, input_precision=PRECISION)
        up = tl.dot(x_tile, up_tile, up, input_precision=PRECISION)
    if saved_gate is not None:
        store_tile(saved_gate, (), row, column, gate)
        store_tile(saved_up, (), row, column, up)
    store_tile(hidden, (), row, column, gate * tl.sigmoid(gate) * up)


def launch_forward(
    runner: Runner,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    results = forward_outputs(x, w_gate, save)
    tokens, features = results[0].shape
    if tokens == 0 or features == 0:
        return results
    if x.shape[1] == 0:  # a descriptor cannot be empty, and the biases still count
        x, w_gate = x.new_zeros((tokens, 1)), x.new_zeros((features, 1))
        w_up = w_gate
    target = runner.target
    width = x.shape[1]
    tile = choose_tile(target, "forward", x.dtype, tokens, features, width)
    with writable(*results[: 3 if save else 1]) as written:
        hidden, *saved = (tiled(result, tile.rows, tile.columns, target) for result in written)
        runner.launch(
            swiglu_forward_kernel,
            tile.count(tokens, features),
            x=tiled(readable(x), tile.rows, tile.depth, target),
            b_gate=None if b_gate is None else b_gate.contiguous(),
            b_up=None if b_up is None else b_up.contiguous(),
            hidden=hidden,
            saved_gate=saved[0] if save else None,
            saved_up=saved[1] if save else None,
            tokens=tokens,
            features=features,
            width=width,
            **weight_arguments(w_gate.T, w_up.T, tile.depth, tile.columns, target),
            **tile.arguments(x.dtype),
        )
    return results
