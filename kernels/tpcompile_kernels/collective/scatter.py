"""A sum of up to three GEMMs, and a reduce-scatter. Each finished tile is stored in its owner's buffer.

The GEMM never waits and raises no flag, since a fence for each tile would idle the tensor cores.
This rank's own rows come last, so the transfers finish while they are computed. A second launch waits
for the peers, and sums.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div, readable, writable
from ..projection.main_loop import accumulate, factor, numbered, stored_transposed
from ..runtime import Runner
from ..tile_access import banded_order, column_parts
from . import tiles
from .flags import ASSERTING, enter, leave, signal_all, take_ticket, wait
from .outputs import scatter_output
from .peers import Peers
from .protocol import row_pitch, rows_per_round
from .transfers import copy, slot_at, sum_partials


@triton.jit(do_not_specialize=["rows", "band"])
def gemm_scatter_kernel(
    group: tl.tuple,
    x0: tl.tensor_descriptor,
    x1: tl.tensor_descriptor,
    x2: tl.tensor_descriptor,
    weight0: tl.tensor_descriptor,
    weight1: tl.tensor_descriptor,
    weight2: tl.tensor_descriptor,
    result: tl.tensor,  # only for its dtype
    steps: tl.tuple,
    rows: tl.tensor,
    pitch: tl.tensor,
    band: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    call = enter(group)
    row_tiles = tl.cdiv(RANKS * rows, ROWS)
    row_tile, column_tile = banded_order(tl.program_id(0), row_tiles, tl.cdiv(pitch, COLUMNS), band)
    row, column = (row_tile + (call.rank + 1) * rows // ROWS) % row_tiles * ROWS, column_tile * COLUMNS
    totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
    for index in tl.static_range(len(steps)):
        x = x0 if index == 0 else x1 if index == 1 else x2
        weight = weight0 if index == 0 else weight1 if index == 1 else weight2
        totals = accumulate(
            totals, x, (weight,), row, column, 0, steps[index], DEPTH, False, TRANSPOSED, PRECISION
        )

    # A tile may span several owners, so that few rows do not cost each of them a pass over the weights.
    tokens = row + tl.arange(0, ROWS)
    slots = slot_at(call, tl.minimum(tokens // rows, RANKS - 1), result.dtype.element_ty)
    starts = slots + (call.rank * rows + tokens % rows) * pitch
    parts = column_parts(totals[0], PART)
    for index in tl.static_range(len(parts)):
        columns = column + index * PART + tl.arange(0, PART)
        inside = (tokens < RANKS * rows)[:, None] & (columns < pitch)[None, :]
        tl.store(starts[:, None] + columns[None, :], parts[index], mask=inside)


@triton.jit
def scatter_kernel(
    group: tl.tuple, x: tl.tensor, elements: tl.tensor, BLOCK: tl.constexpr, RANKS: tl.constexpr
) -> None:
    """Stores what the GEMM would, from partial sums that are already computed."""
    call = enter(group)
    owner, start = (tl.program_id(0) + call.rank + 1) % RANKS, tl.program_id(0) // RANKS * BLOCK
    partial = slot_at(call, owner, x.dtype.element_ty) + call.rank * elements
    copy(x + owner * elements + start, partial + start, tl.minimum(BLOCK, elements - start), BLOCK)


@triton.jit
def sum_scattered_kernel(
    group: tl.tuple,
    result: tl.tensor,
    elements: tl.tensor,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> None:
    call = enter(group)
    if take_ticket(call, 0) == 0:  # the GEMM's launch has ended, so this release covers its stores
        signal_all(call, call.rank, RANKS)
    wait(call, 0, RANKS, 1, 1, RANKS, CLOCK)
    partials = slot_at(call, call.rank, result.dtype.element_ty)
    for start in tl.range(tl.program_id(0) * BLOCK, elements, tl.num_programs(0) * BLOCK, num_stages=1):
        offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        inside = offsets < elements
        tl.store(result + offsets, sum_partials(partials + offsets, elements, inside, RANKS), mask=inside)
    leave(call, RANKS)


@contextmanager
def _round(runner: Runner, peers: Peers, result: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Gives the kernels' `group` and the result's rows. The block sends, and the sum follows."""
    target, dtype, (rows, width) = runner.target, result.dtype, result.shape
    elements = rows * row_pitch(width, dtype)
    block = tiles.streaming_block(target, elements, dtype)
    shared = peers.waiting_arguments(runner, "reduce_scatter", dtype, rows, width)
    with writable(result) as (written,):
        yield shared["group"], written
        runner.launch(
            sum_scattered_kernel,
            tiles.waiting_programs(target, peers, ceil_div(elements, block)),
            result=written,
            elements=elements,
            BLOCK=block,
            num_warps=8,
            **shared,
            **ASSERTING,
        )
    peers.raise_if_failed()


def _launch_round(
    runner: Runner, peers: Peers, xs: Sequence[Tensor], weights: Sequence[Tensor], result: Tensor
) -> None:
    target, ranks, dtype, (rows, width) = runner.target, peers.ranks, result.dtype, result.shape
    pitch, depths = row_pitch(width, dtype), [weight.shape[1] for weight in weights]
    tile = tiles.choose_tile(runner, "gemm_reduce_scatter", dtype, ranks, rows, [width], sum(depths))
    transposed = stored_transposed(weights[0].T)
    with _round(runner, peers, result) as (group, written):
        runner.launch(
            gemm_scatter_kernel,
            tiles.count_tiles(tile, ranks * rows, [pitch]),
            group=group,
            **numbered("x", [factor(x.flatten(0, 1), tile.rows, tile.depth, target) for x in xs]),
            **numbered(
                "weight", [factor(w.T, tile.depth, tile.columns, target, transposed) for w in weights]
            ),
            result=written,
            steps=tuple(ceil_div(depth, tile.depth) for depth in depths),
            rows=rows,
            pitch=pitch,
            TRANSPOSED=transposed,
            RANKS=ranks,
            **tiles.gemm_arguments(tile, dtype, rows, target),
        )


def launch_reduce_scatter(runner: Runner, peers: Peers, x: Tensor) -> Tensor:
    result = x.new_empty(x.shape[1:])
    if result.numel() == 0:
        return result
    step = rows_per_round(peers, x.shape[2], x.dtype)
    for start in range(0, len(result), step):
        partials = readable(x[:, start : start + step].contiguous())
        elements = partials[0].numel()
        block = tiles.streaming_block(runner.target, elements, x.dtype)
        with _round(runner, peers, result[start : start + step]) as (group, _):
            runner.launch(
                scatter_kernel,
                peers.ranks * ceil_div(elements, block),
                group=group,
                x=partials,
                elements=elements,
                BLOCK=block,
                RANKS=peers.ranks,
                num_warps=8,
            )
    return result


def launch_gemm_reduce_scatter(
    runner: Runner, peers: Peers, xs: Sequence[Tensor], weights: Sequence[Tensor]
) -> Tensor:
    result = scatter_output(xs, weights)
    if result.numel() == 0:
        return result
    rows, width = result.shape
    if kept := [index for index, weight in enumerate(weights) if weight.shape[1] > 0]:
        xs, weights = [xs[index] for index in kept], [weights[index] for index in kept]
    else:  # the peers still expect this rank's partial sum, which is zero
        xs, weights = [result.new_zeros((peers.ranks, rows, 1))], [result.new_zeros((width, 1))]
    step = rows_per_round(peers, width, result.dtype)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        _launch_round(runner, peers, [x[:, part] for x in xs], weights, result[part])
    return result
