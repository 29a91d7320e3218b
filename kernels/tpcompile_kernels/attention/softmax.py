"""The online softmax, which the forward and decoding kernels share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..tile_access import load_tile
from .scores import masked_scores, raw_scores, row_products, sink_scores
from .spans import masked_step, walk_of

LEAST_PEAK = tl.constexpr(torch.finfo(torch.float32).min)  # finite, so that -inf less it is not NaN


class Queries(NamedTuple):
    """A tile of q. `head` and `positions` broadcast to a column."""

    tile: Any
    source: Any  # as `row_products` takes it
    batch: Any
    head: Any
    positions: Any


class Stream(NamedTuple):
    """Where one head's keys and values are read."""

    k: Any
    v: Any
    plane: Any
    column: Any  # of the values


@triton.jit
def nothing_seen(queries: tl.tuple, VALUE_WIDTH: tl.constexpr) -> tl.tuple:
    """The state: each row's peak, denominator and numerator."""
    # As vectors, the first two would take the layout of an unaligned mask, and be computed twice.
    ROWS: tl.constexpr = queries.tile.shape[0]
    peak = tl.full((ROWS, 1), LEAST_PEAK, tl.float32)
    return peak, tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, VALUE_WIDTH), tl.float32)


@triton.jit
def after_block(
    state: tl.tuple,
    queries: tl.tuple,
    stream: tl.tuple,
    first_key: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    band: tl.tuple,
    KEYS: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The state after `KEYS` more keys. `band` is None in a full block. `scaling.gain` is not negative."""
    peak, denominator, numerator = state
    WIDTH: tl.constexpr = queries.tile.shape[1]
    k_tile = load_tile(stream.k, stream.plane, first_key, 0, KEYS, WIDTH)
    k_source = (stream.k, stream.plane, first_key)
    products = row_products(queries.tile, k_tile, queries.source, k_source, SLICES, PRECISION)
    raw = raw_scores(products, scaling, k_tile.dtype)
    if band is None:
        # Scaling after the maximum leaves one fused multiply-add per score.
        new_peak = tl.maximum(peak, tl.max(raw, 1)[:, None] * scaling.gain_base2)
        weights = tl.exp2(raw * scaling.gain_base2 - new_peak)
    else:
        keys = first_key + tl.arange(0, KEYS)[None, :]
        scores = masked_scores(
            raw, scaling, mask, band, queries.batch, queries.head, queries.positions, keys
        )[0]
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights = tl.exp2(scores - new_peak)
    decay = tl.exp2(peak - new_peak)
    denominator = denominator * decay + tl.sum(weights, 1)[:, None]
    v_tile = load_tile(stream.v, stream.plane, first_key, stream.column, KEYS, numerator.shape[1])
    numerator = tl.dot(weights.to(v_tile.dtype), v_tile, numerator * decay, input_precision=PRECISION)
    return new_peak, denominator, numerator


@triton.jit
def after_sinks(
    state: tl.tuple, queries: tl.tuple, sinks: tl.tuple, mask: tl.tuple, band: tl.tuple, counts: tl.tensor
) -> tl.tuple:
    """A sink is a key with no value. `sinks` may be None, and is ignored unless it `counts`."""
    if sinks is not None:
        peak, denominator, numerator = state
        scores = sink_scores(sinks, mask, band, queries.batch, queries.head, queries.positions)
        scores = tl.where(counts, scores, float("-inf"))
        new_peak = tl.maximum(peak, scores)
        decay = tl.exp2(peak - new_peak)
        state = new_peak, denominator * decay + tl.exp2(scores - new_peak), numerator * decay
    return state


@triton.jit
def finished(state: tl.tuple) -> tl.tuple:
    """The output, and a column of base-2 log-sum-exps. A row that saw nothing gives zeros and -inf."""
    peak, denominator, numerator = state
    return numerator * tl.where(denominator == 0, 0.0, 1 / denominator), peak + tl.log2(denominator)


@triton.jit
def attend(
    queries: tl.tuple,
    full_stream: tl.tuple,
    masked_stream: tl.tuple,
    spans: tl.tuple,
    scaling: tl.tuple,
    mask: tl.tuple,
    band: tl.tuple,
    KEYS: tl.constexpr,
    MASKED_KEYS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The state after all of `spans`. Masked blocks may be narrower, which leaves registers for the mask."""
    state = nothing_seen(queries, VALUE_WIDTH)
    walk = walk_of(spans, KEYS, KEYS // MASKED_KEYS)
    for first_key in tl.range(walk.full_begin * MASKED_KEYS, walk.full_end * MASKED_KEYS, KEYS):
        state = after_block(
            state, queries, full_stream, first_key, scaling, None, None, KEYS, SLICES, PRECISION
        )
    for turn in tl.range(walk.begin, walk.masked_end, disable_licm=True):  # hoisted addresses would spill
        first_key = masked_step(walk, turn) * MASKED_KEYS
        state = after_block(
            state, queries, masked_stream, first_key, scaling, mask, band, MASKED_KEYS, SLICES, PRECISION
        )
    return state
