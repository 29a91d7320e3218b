"""Attention forward. A program owns a block of queries and streams keys through a running softmax."""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import addressed, ceil_div, readable, writable
from ..runtime import Runner, Target
from ..tile_access import at_least_once, banded_order, load_tile, store_tile
from .scoring import BAND_ARGUMENTS, Scoring
from .softmax import Queries, Stream, after_block, after_sinks, attend, finished, nothing_seen
from .spans import Band, keys_in_band, keys_seen_by
from .tiles import Tile, choose_tile, l2_group_size

_NARROW_KEYS = 64  # the most that leave registers for a tile of the mask


@triton.jit
def _head_descriptor(
    operand: tl.tuple, batch: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor_descriptor:
    """Hopper's warp specialisation takes only descriptors that the kernel makes."""
    pointer, rows, columns, row_stride, batch_stride, head_stride = operand
    corner = pointer + batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    return tl.make_tensor_descriptor(corner, [rows, columns], [row_stride, 1], [ROWS, WIDTH])


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "heads_per_l2_group", *BAND_ARGUMENTS])
def attention_forward_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    narrow_k: tl.tensor_descriptor,
    narrow_v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    lse: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    sinks: tl.tuple,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    heads_per_l2_group: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    q_length: tl.tensor,
    kv_length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED_KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
    SPECIALIZED: tl.constexpr,
) -> None:
    """`narrow_k` and `narrow_v` read `MASKED_KEYS` keys at a time, and are None if that is `KEYS`."""
    band = Band(lowest, highest, q_length, kv_length)
    blocks = tl.cdiv(q_length, QUERIES)
    batch_head, turn = banded_order(tl.program_id(0) // VALUE_SLICES, batch_heads, blocks, heads_per_l2_group)
    first_query = (blocks - 1 - turn) * QUERIES  # the last queries see the most keys
    column = tl.program_id(0) % VALUE_SLICES * VALUE_WIDTH
    batch = batch_head // heads
    head = batch_head % heads
    positions = first_query + tl.arange(0, QUERIES)[:, None]
    if SPECIALIZED:
        # The compiler specialises a single loop only, so every block is tested against the bounds.
        q_tile = _head_descriptor(q, batch, head, QUERIES, WIDTH).load([first_query, 0])
        queries = Queries(q_tile, (), batch, head, positions)
        k_head = _head_descriptor(k, batch, head // group, KEYS, WIDTH)
        stream = Stream(k_head, _head_descriptor(v, batch, head // group, KEYS, VALUE_WIDTH), (), column)
        out_head = _head_descriptor(out, batch, head, QUERIES, VALUE_WIDTH)
        spans = keys_in_band(band, first_query, QUERIES)
        state = nothing_seen(queries, VALUE_WIDTH)
        for offset in tl.range(0, at_least_once(spans.end - spans.begin), KEYS, warp_specialize=True):
            state = after_block(
                state, queries, stream, spans.begin + offset, scaling, None, band, KEYS, 1, PRECISION
            )
        out_tile, lse_base2 = finished(after_sinks(state, queries, sinks, None, band, True))
        store_tile(out_head, (), first_query, column, out_tile)
    else:
        spans = keys_seen_by(mask, band, batch, head, first_query, QUERIES)
        q_tile = load_tile(q, (batch, head), first_query, 0, QUERIES, WIDTH)
        queries = Queries(q_tile, (q, (batch, head), first_query), batch, head, positions)
        stream = Stream(k, v, (batch, head // group), column)
        narrow = stream if narrow_k is None else Stream(narrow_k, narrow_v, stream.plane, column)
        state = attend(
            queries,
            stream,
            narrow,
            spans,
            scaling,
            mask,
            band,
            KEYS,
            MASKED_KEYS,
            VALUE_WIDTH,
            SLICES,
            PRECISION,
        )
        out_tile, lse_base2 = finished(after_sinks(state, queries, sinks, mask, band, True))
        store_tile(out, (batch, head), first_query, column, out_tile)
    tl.store(lse + batch_head.to(tl.int64) * q_length + positions, lse_base2, mask=positions < q_length)


def with_positive_scale(q: Tensor, scoring: Scoring) -> tuple[Tensor, Scoring]:
    """The running softmax takes the maximum before it scales."""
    return (-q, replace(scoring, scale=-scoring.scale)) if scoring.scale < 0 else (q, scoring)


def _operands(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, masked: bool, tile: Tile, target: Target
) -> dict[str, Any]:
    def operand(tensor: Tensor, rows: int) -> Any:
        return addressed(tensor) if tile.specialized else tile.over(tensor, rows, target)

    narrows = masked and tile.keys > _NARROW_KEYS and not target.is_cpu
    return dict(
        q=operand(q, tile.queries),
        k=operand(k, tile.keys),
        v=operand(v, tile.keys),
        narrow_k=operand(k, _NARROW_KEYS) if narrows else None,
        narrow_v=operand(v, _NARROW_KEYS) if narrows else None,
        out=operand(out, tile.queries),
        MASKED_KEYS=_NARROW_KEYS if narrows else tile.keys,
        SPECIALIZED=tile.specialized,
    )


def token_major_like(rows: Tensor, columns: Tensor) -> Tensor:
    """[B, H, L, D] stored as [B, L, H, D], which the next projection reads without a copy.

    It has the last size of `columns`, and all others of `rows`.
    """
    batch, heads, length, _ = rows.shape
    return rows.new_empty((batch, length, heads, columns.shape[3])).transpose(1, 2)


def row_statistics(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def forward_outputs(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return token_major_like(q, v), row_statistics(q)


def launch_forward(
    runner: Runner, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    out, lse = forward_outputs(q, v)
    if q.numel() == 0 or k.numel() == 0:
        logits = lse.fill_(-math.inf) if scoring.sinks is None else lse.copy_(scoring.sinks)
        return out.zero_(), logits.div_(math.log(2))
    q, scoring = with_positive_scale(q, scoring)
    target = runner.target
    batch, heads, q_length, _ = q.shape
    group = heads // k.shape[1]
    tile = choose_tile(runner, "forward", q, k, v, scoring)
    with writable(out) as (out_rows,):
        runner.launch(
            attention_forward_kernel,
            batch * heads * ceil_div(q_length, tile.queries) * tile.slices(v),
            **_operands(
                readable(q), readable(k), readable(v), out_rows, scoring.mask is not None, tile, target
            ),
            lse=lse,
            sinks=scoring.sinks_argument(),
            batch_heads=batch * heads,
            heads=heads,
            group=group,
            heads_per_l2_group=l2_group_size(target, k, sharing=group, limit=batch * heads),
            **scoring.arguments(q_length, k.shape[2]),
            **tile.arguments(q, v, target),
        )
    return out, lse
