"""The two GEMMs of SwiGLU's backward pass.

Neither is persistent. They run beside collectives, which hold some multiprocessors, and a fixed
share of tiles for each multiprocessor would wait for those.
"""

import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.mlp.outputs import input_gradient, weight_gradients
from tpcompile_kernels.mlp.tiles import choose_tile
from tpcompile_kernels.mlp.weights import load_weight, weight_arguments
from tpcompile_kernels.operands import readable, tiled, writable
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.tile_access import at_least_once, load_tile, store_tile, tile_corner


@triton.jit(do_not_specialize=["tokens", "features", "width"])
def swiglu_backward_input_kernel(
    grad_gate: tl.tensor_descriptor,
    grad_up: tl.tensor_descriptor,
    w_gate: tl.tensor_descriptor,
    w_up: tl.tensor_descriptor,
    grad_x: tl.tensor_descriptor,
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
    row, column = tile_corner(tl.program_id(0), tokens, width, ROWS, COLUMNS, BAND)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # One loop each: on Blackwell, Triton miscompiles a loop with two products into one accumulator.
    for is_up in tl.static_range(2):
        for term in tl.range(0, at_least_once(features), DEPTH):
            grad_tile = load_tile(grad_up if is_up else grad_gate, (), row, term, ROWS, DEPTH)
            weight_tile = load_weight(w_up if is_up else w_gate, term, column, DEPTH, COLUMNS, TRANSPOSED)
            total = tl.dot(grad_tile, weight_tile, total, input_precision=PRECISION)
    store_tile(grad_x, (), row, column, total)


@triton.jit(do_not_specialize=["tokens", "features", "width"])
def swiglu_backward_weight_kernel(
    grad_gate: tl.tensor_descriptor,
    grad_up: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    grad_w_gate: tl.tensor_descriptor,
    grad_w_up: tl.tensor_descriptor,
    tokens: tl.tensor,
    features: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, column = tile_corner(tl.program_id(0), features, width, ROWS, COLUMNS, BAND)
    gate_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for token in tl.range(0, at_least_once(tokens), DEPTH):
        x_tile = load_tile(x, (), token, column, DEPTH, COLUMNS)
        gate_tile = load_tile(grad_gate, (), token, row, DEPTH, ROWS)
        up_tile = load_tile(grad_up, (), token, row, DEPTH, ROWS)
        gate_total = tl.dot(gate_tile.T, x_tile, gate_total, input_precision=PRECISION)
        up_total = tl.dot(up_tile.T, x_tile, up_total, input_precision=PRECISION)
    store_tile(grad_w_gate, (), row, column, gate_total)
    store_tile(grad_w_up, (), row, column, up_total)


def launch_backward_input(
    runner: Runner, grad_gate: Tensor, grad_up: Tensor, w_gate: Tensor, w_up: Tensor
) -> Tensor:
    grad_x = input_gradient(grad_gate, w_gate)
    if grad_x.numel() == 0 or grad_gate.numel() == 0:
        return grad_x.zero_()
    target = runner.target
    (tokens, features), width = grad_gate.shape, w_gate.shape[1]
    tile = choose_tile(target, "input", grad_x.dtype, tokens, width, features)
    with writable(grad_x) as (written,):
        runner.launch(
            swiglu_backward_input_kernel,
            tile.count(tokens, width),
            grad_gate=tiled(readable(grad_gate), tile.rows, tile.depth, target),
            grad_up=tiled(readable(grad_up), tile.rows, tile.depth, target),
            grad_x=tiled(written, tile.rows, tile.columns, target),
            tokens=tokens,
            features=features,
            width=width,
            **weight_arguments(w_gate, w_up, tile.depth, tile.columns, target),
            **tile.arguments(grad_x.dtype),
        )
    return grad_x


def launch_backward_weight(
    runner: Runner, grad_gate: Tensor, grad_up: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    grad_w_gate, grad_w_up = weight_gradients(grad_gate, x)
    if grad_w_gate.numel() == 0 or x.numel() == 0:
        return grad_w_gate.zero_(), grad_w_up.zero_()
    target = runner.target
    (tokens, features), width = grad_gate.shape, x.shape[1]
    tile = choose_tile(target, "weight", x.dtype, features, width, tokens)
    with writable(grad_w_gate, grad_w_up) as (gate_written, up_written):
        runner.launch(
            swiglu_backward_weight_kernel,
            tile.count(features, width),
            grad_gate=tiled(readable(grad_gate), tile.depth, tile.rows, target),
            grad_up=tiled(readable(grad_up), tile.depth, tile.rows, target),
            x=tiled(readable(x), tile.depth, tile.columns, target),
            grad_w_gate=tiled(gate_written, tile.rows, tile.columns, target),
            grad_w_up=tiled(up_written, tile.rows, tile.columns, target),
            tokens=tokens,
            features=features,
            width=width,
            **tile.arguments(x.dtype),
        )
    return grad_w_gate, grad_w_up
