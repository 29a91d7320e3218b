"""Attention forward. A program owns a block of queries and streams keys through a running softmax."""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.attention.outputs import forward_outputs
from tpcompile_kernels.attention.products import row_products
from tpcompile_kernels.attention.scores import masked_scores, raw_scores
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.attention.spans import Band, keys_seen_by, masked_step, walk_of
from tpcompile_kernels.attention.tiles import choose_tile, heads_in_l2
from tpcompile_kernels.operands import ceil_div, readable, tiled, writable
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.tile_access import banded_order, load_tile, store_tile

LN_2 = tl.constexpr(math.log(2))
LEAST_PEAK = tl.constexpr(torch.finfo(torch.float32).min)  # finite, so that -inf less it is not NaN
BAND_ARGUMENTS = ["lowest", "highest", "q_length", "kv_length"]


@triton.jit
def attend(
    q_tile: tl.tensor,
    q_rows: tl.tuple,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    kv_plane: tl.tuple,
    column: tl.tensor,
    spans: tl.tuple,
    scaling: tl.tuple,
    mask: tl.tuple,
    band: tl.tuple,
    head: tl.tensor,
    queries: tl.tensor,
    KEYS: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The output and the base-2 log-sum-exp of `q_tile` over `spans`. `scaling.gain` is not negative."""
    QUERIES: tl.constexpr = q_tile.shape[0]
    WIDTH: tl.constexpr = q_tile.shape[1]
    peak = tl.full((QUERIES,), LEAST_PEAK, tl.float32)
    denominator = tl.zeros((QUERIES,), tl.float32)
    numerator = tl.zeros((QUERIES, WIDTH), tl.float32)
    walk = walk_of(spans, KEYS, 1)
    for masked in tl.static_range(2):
        for turn in tl.range(
            walk.begin if masked else walk.plain_begin, walk.masked_end if masked else walk.plain_end
        ):
            first_key = (masked_step(walk, turn) if masked else turn) * KEYS
            k_tile = load_tile(k, kv_plane, first_key, column, KEYS, WIDTH)
            products = row_products(q_tile, k_tile, q_rows, (k, kv_plane, first_key), SLICES, PRECISION)
            raw = raw_scores(products, scaling, q_tile.dtype)
            if masked:
                keys = first_key + tl.arange(0, KEYS)[None, :]
                scores = masked_scores(raw, scaling, mask, band, kv_plane[0], head, queries, keys)[0]
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
            else:
                # Scaling after the maximum leaves one fused multiply-add per score.
                new_peak = tl.maximum(peak, tl.max(raw, 1) * scaling.gain_base2)
                weights = tl.exp2(raw * scaling.gain_base2 - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            denominator = denominator * decay + tl.sum(weights, 1)
            v_tile = load_tile(v, kv_plane, first_key, column, KEYS, WIDTH)
            numerator *= decay[:, None]
            numerator = tl.dot(weights.to(v_tile.dtype), v_tile, numerator, input_precision=PRECISION)
    inverse = tl.where(denominator == 0, 0.0, 1 / denominator)
    return numerator * inverse[:, None], peak + tl.log2(denominator)


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "together", *BAND_ARGUMENTS])
def attention_forward_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    lse: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    together: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    q_length: tl.tensor,
    kv_length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    band = Band(lowest, highest, q_length, kv_length)
    blocks = tl.cdiv(q_length, QUERIES)
    batch_head, turn = banded_order(tl.program_id(0) // SLICES, batch_heads, blocks, together)
    first_query = (blocks - 1 - turn) * QUERIES  # the last queries see the most keys
    column = tl.program_id(0) % SLICES * WIDTH
    batch = batch_head // heads
    head = batch_head % heads
    queries = first_query + tl.arange(0, QUERIES)
    spans = keys_seen_by(mask, band, batch, head, first_query, QUERIES)
    out_tile, lse_base2 = attend(
        load_tile(q, (batch, head), first_query, column, QUERIES, WIDTH),
        (q, (batch, head), first_query),
        k,
        v,
        (batch, head // group),
        column,
        spans,
        scaling,
        mask,
        band,
        head,
        queries[:, None],
        KEYS,
        SLICES,
        PRECISION,
    )
    store_tile(out, (batch, head), first_query, column, out_tile)
    tl.store(lse + batch_head.to(tl.int64) * q_length + queries, lse_base2 * LN_2, mask=queries < q_length)


def with_positive_scale(q: Tensor, scoring: Scoring) -> tuple[Tensor, Scoring]:
    """`attend` takes the maximum before it scales."""
    return (-q, replace(scoring, scale=-scoring.scale)) if scoring.scale < 0 else (q, scoring)


def launch_forward(
    runner: Runner, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    out, lse = forward_outputs(q)
    if q.numel() == 0 or k.numel() == 0:
        return out.zero_(), lse.fill_(-math.inf)
    q, scoring = with_positive_scale(q, scoring)
    target = runner.target
    batch, heads, q_length, head_size = q.shape
    group = heads // k.shape[1]
    tile = choose_tile(runner, "forward", q, k, scoring)
    with writable(out) as (out_rows,):
        runner.launch(
            attention_forward_kernel,
            batch * heads * ceil_div(q_length, tile.queries) * tile.slices(head_size),
            q=tiled(readable(q), tile.queries, tile.width, target),
            k=tiled(readable(k), tile.keys, tile.width, target),
            v=tiled(readable(v), tile.keys, tile.width, target),
            out=tiled(out_rows, tile.queries, tile.width, target),
            lse=lse,
            batch_heads=batch * heads,
            heads=heads,
            group=group,
            together=heads_in_l2(target, k, sharing=group, limit=batch * heads),
            **scoring.arguments(q_length, k.shape[2]),
            **tile.arguments(q),
        )
    return out, lse
