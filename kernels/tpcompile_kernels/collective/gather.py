"""All-gather and up to three GEMMs. A tile starts as soon as its own rows have arrived.

The first programs to run are senders: they push this rank's rows to the peers, and then join the
others, which take tiles by ticket. Tiles start at this rank's rows and go on in the order of arrival.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..operands import ceil_div, readable, tiled, writable
from ..projection.forward import with_nonzero_depth
from ..projection.main_loop import accumulate, count_tiles, factor, locate, numbered, pick, stored_transposed
from ..runtime import Runner
from ..tile_access import add_bias, banded_order, column_parts, store_tile
from . import tiles
from .flags import ASSERTING, KernelCall, enter, fence_copy_engine, leave, take_ticket, wait
from .outputs import gather_outputs
from .peers import Peers
from .protocol import gather_chunk, rows_per_round
from .transfers import copy, send, slot_at

_ARRIVALS, _SENDS, _TILES = (tl.constexpr(queue) for queue in range(3))
_PROGRAMS_PER_SENDER = 6  # one program in this many is expected to fill the link


@triton.jit
def _deliver(
    call: KernelCall,
    x: tl.tensor,
    elements: tl.tensor,
    chunk: tl.tensor,
    to_self: tl.tensor,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Sends this rank's rows, first to the previous rank, which is the first to need them."""
    chunks = tl.cdiv(elements, chunk)
    skipped = tl.where(to_self, 0, chunks)
    ticket = take_ticket(call, _SENDS) + skipped
    while ticket < RANKS * chunks:
        rank, start = (call.rank + RANKS - ticket // chunks) % RANKS, ticket % chunks * chunk
        offset, flag = call.rank * elements + start, call.rank * chunks + ticket % chunks
        send(call, x + start, tl.minimum(chunk, elements - start), rank, offset, flag, BLOCK)
        ticket = take_ticket(call, _SENDS) + skipped


@triton.jit
def _flag_of(element: tl.tensor, elements: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    return element // elements * tl.cdiv(elements, chunk) + element % elements // chunk


@triton.jit
def _store_biased(
    result: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    total: tl.tensor,
    biases: tl.tuple,
    which: tl.tensor,
    PART: tl.constexpr,
) -> None:
    """`biases` is None, or a pointer and a length for each weight."""
    if biases is not None:
        bias, length = biases[0]
        for index in tl.static_range(1, len(biases)):
            bias = tl.where(which == index, biases[index][0], bias)
            length = tl.where(which == index, biases[index][1], length)
    parts = column_parts(total, PART)
    for index in tl.static_range(len(parts)):
        part, start = parts[index], column + index * PART
        if biases is not None:
            part = add_bias(part, bias, start + tl.arange(0, PART), length)
        store_tile(result, (), row, start, part)


@triton.jit(do_not_specialize=["rows", "steps", "band", "senders"])
def all_gather_gemm_kernel(
    group: tl.tuple,
    x: tl.tensor,
    own_rows: tl.tensor_descriptor,
    slot0: tl.tensor_descriptor,
    slot1: tl.tensor_descriptor,
    weight0: tl.tensor_descriptor,
    weight1: tl.tensor_descriptor,
    weight2: tl.tensor_descriptor,
    result0: tl.tensor_descriptor,
    result1: tl.tensor_descriptor,
    result2: tl.tensor_descriptor,
    biases: tl.tuple,
    features: tl.tuple,
    gathered: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    chunk: tl.tensor,
    steps: tl.tensor,
    band: tl.tensor,
    senders: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PART: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    COPY_ENGINE: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
    CLOCK: tl.constexpr,
) -> None:
    call = enter(group)
    elements, first_own = rows * pitch, call.rank * rows
    if take_ticket(call, _ARRIVALS) < senders:
        # Only a tile that spans two ranks reads this rank's rows from the slot.
        _deliver(call, x, elements, chunk, rows % ROWS != 0, BLOCK, RANKS)

    row_tiles, column_tiles = tl.cdiv(RANKS * rows, ROWS), count_tiles(features, COLUMNS)
    ticket = take_ticket(call, _TILES)
    while ticket < row_tiles * column_tiles:
        row_tile, column_tile = banded_order(ticket, row_tiles, column_tiles, band)
        row = (row_tile + tl.cdiv(first_own, ROWS)) % row_tiles * ROWS
        height = tl.minimum(ROWS, RANKS * rows - row)
        own = (row >= first_own) & (row + height <= first_own + rows)
        if not own:
            first = _flag_of(row * pitch, elements, chunk)
            last = _flag_of((row + height) * pitch - 1, elements, chunk)
            wait(call, first, last + 1, tl.cdiv(elements, chunk), 1, RANKS, CLOCK)
            if COPY_ENGINE:
                fence_copy_engine()
        source_row = tl.where(own, row - first_own, row)

        if weight0 is not None:
            which, column = locate(column_tile, features, COLUMNS)
            left = pick(tl.where(own, 2, call.slot), slot0, slot1, own_rows)
            right = pick(which, weight0, weight1, weight2)
            totals = (tl.zeros((ROWS, COLUMNS), tl.float32),)
            totals = accumulate(
                totals, left, (right,), source_row, column, 0, steps, DEPTH, False, TRANSPOSED, PRECISION
            )
            _store_biased(pick(which, result0, result1, result2), row, column, totals[0], biases, which, PART)

        if gathered is not None:  # the tiles of these rows share their copying, while they are in L2
            top, bottom = column_tile * height // column_tiles, (column_tile + 1) * height // column_tiles
            start, count = (source_row + top) * pitch, (bottom - top) * pitch
            destination = gathered + (row + top) * pitch
            if own:  # AMD's compiler fails on a branch that yields either pointer
                copy(x + start, destination, count, BLOCK)
            else:
                copy(slot_at(call, call.rank, x.dtype.element_ty) + start, destination, count, BLOCK)
        ticket = take_ticket(call, _TILES)


@triton.jit
def leave_kernel(group: tl.tuple, RANKS: tl.constexpr) -> None:
    """Apart from the GEMM, because ptxas serializes the products of a kernel that can assert."""
    leave(enter(group), RANKS)


def _launch_round(
    runner: Runner,
    peers: Peers,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *outputs: Tensor,
) -> None:
    """Writes a product for each weight, and then the gathered rows if an output is left.

    A rank without weights still has a column of tiles, which wait and copy.
    """
    results, gathered = outputs[: len(weights)], next(iter(outputs[len(weights) :]), None)
    target, ranks, (rows, width) = runner.target, peers.ranks, x.shape
    x = readable(x.contiguous())
    pitch, chunk = x.shape[1], gather_chunk(peers, x.numel(), x.dtype)
    features = tuple(weight.shape[0] for weight in weights) or (1,)
    tile = tiles.choose_tile(runner, "all_gather_gemm", x.dtype, ranks, rows, features, width)
    transposed = bool(weights) and stored_transposed(weights[0].T)
    slots = [
        tiled(peers.slot(i, x.dtype, ranks * rows, pitch), tile.rows, tile.depth, target) for i in (0, 1)
    ]
    work = tiles.count_tiles(tile, ranks * rows, features) + ranks * ceil_div(x.numel(), chunk)
    programs = tiles.waiting_programs(target, peers, work)
    own_tiles = tiles.count_tiles(tile, rows // tile.rows * tile.rows, features)
    vectors = tuple((x, 0) if bias is None else (bias.contiguous(), len(bias)) for bias in biases)
    shared = peers.waiting_arguments(runner, "all_gather", x.dtype, rows, width, chunk)
    runner.launch(
        all_gather_gemm_kernel,
        programs,
        x=x,
        own_rows=tiled(x, tile.rows, tile.depth, target),
        slot0=slots[0],
        slot1=slots[1],
        **numbered("weight", [factor(w.T, tile.depth, tile.columns, target, transposed) for w in weights]),
        **numbered("result", [tiled(result, tile.rows, tile.part, target) for result in results]),
        biases=vectors if any(length for _, length in vectors) else None,
        features=features,
        gathered=gathered,
        rows=rows,
        pitch=pitch,
        chunk=chunk,
        steps=ceil_div(width, tile.depth),
        senders=max(ceil_div(programs, _PROGRAMS_PER_SENDER), programs - own_tiles),
        TRANSPOSED=transposed,
        COPY_ENGINE=target.uses_descriptors and not peers.interpreted,
        BLOCK=2 * tiles.streaming_block(target, chunk, x.dtype),
        **tiles.gemm_arguments(tile, x.dtype, rows, target),
        **shared,
    )
    runner.launch(leave_kernel, 1, group=shared["group"], RANKS=ranks, num_warps=1, **ASSERTING)
    peers.raise_if_failed()


def launch_all_gather_gemm(
    runner: Runner,
    peers: Peers,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    keep: bool,
) -> tuple[list[Tensor], Tensor]:
    products, gathered = gather_outputs(x, weights, peers.ranks, keep)
    kept = [index for index, weight in enumerate(weights) if weight.shape[0] > 0]
    wanted = [products[index] for index in kept] + [gathered] * (gathered.numel() > 0)
    x, weights = with_nonzero_depth(x, [weights[index] for index in kept])
    step = rows_per_round(peers, x.shape[1], x.dtype)
    for start in range(0, len(x), step):
        pieces = [out[:, start : start + step] for out in wanted]
        # The kernel writes matrices, which only a single round's pieces are.
        dense = [piece if piece.is_contiguous() else piece.new_empty(piece.shape) for piece in pieces]
        with writable(*(piece.flatten(0, 1) for piece in dense)) as written:
            _launch_round(
                runner, peers, x[start : start + step], weights, [biases[i] for i in kept], *written
            )
        for piece, values in zip(pieces, dense, strict=True):
            if values is not piece:
                piece.copy_(values)
    return products, gathered
