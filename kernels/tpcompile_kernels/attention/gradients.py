"""The backward kernels: one owns blocks of dq, and one owns blocks of dk and dv.

Both recompute the softmax. That costs two more products than adding to dq with atomics, and gives
the same bits on every run.
"""

import triton
import triton.language as tl

from ..tile_access import banded_order, load_tile, store_tile
from .scores import masked_scores, raw_scores, row_products, sink_scores
from .scoring import BAND_ARGUMENTS
from .spans import Band, keys_seen_by, masked_step, queries_seeing, walk_of


@triton.jit
def _weights(
    products: tl.tensor,
    normalizer: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    band: tl.tuple,
    plane: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    dtype: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The softmax, and the softmax times each score's derivative by its scaled product."""
    raw = raw_scores(products, scaling, dtype)
    if MASKED:
        scores, differentiable = masked_scores(raw, scaling, mask, band, plane[0], plane[1], queries, keys)
        weights = tl.exp2(scores - normalizer)
        slopes = tl.where(differentiable, weights, 0.0)
    else:
        weights = tl.exp2(raw * scaling.gain_base2 - normalizer)
        slopes = weights
    if scaling.squeeze is not None:
        slopes *= 1 - raw * raw
    return weights, slopes


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "heads_per_l2_group", *BAND_ARGUMENTS])
def attention_dq_kernel(
    grad_out: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    dq: tl.tensor_descriptor,
    sinks: tl.tuple,
    dsinks: tl.tensor,
    lse: tl.tensor,
    normalizers: tl.tensor,
    expected_grad: tl.tensor,
    scale: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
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
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Also writes `normalizers` and `expected_grad`, in whole blocks, for the dk and dv kernel."""
    band = Band(lowest, highest, q_length, kv_length)
    blocks = tl.cdiv(q_length, QUERIES)
    batch_head, position = banded_order(tl.program_id(0) // SLICES, batch_heads, blocks, heads_per_l2_group)
    first_query = (blocks - 1 - position) * QUERIES
    column = tl.program_id(0) % SLICES * WIDTH
    plane = (batch_head // heads, batch_head % heads)
    kv_plane = (plane[0], plane[1] // group)
    queries = first_query + tl.arange(0, QUERIES)
    walk = walk_of(keys_seen_by(mask, band, plane[0], plane[1], first_query, QUERIES), KEYS, 1)

    # The softmax-weighted mean of a row's weight gradients equals grad_out . out.
    expected = tl.zeros((QUERIES,), tl.float32)
    for index in tl.static_range(VALUE_SLICES):
        grad_tile = load_tile(grad_out, plane, first_query, index * VALUE_WIDTH, QUERIES, VALUE_WIDTH)
        out_tile = load_tile(out, plane, first_query, index * VALUE_WIDTH, QUERIES, VALUE_WIDTH)
        expected += tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    head_index = batch_head.to(tl.int64)
    row_lse = tl.load(lse + head_index * q_length + queries, mask=queries < q_length, other=float("-inf"))
    # Dividing by infinity gives no weight to a row that is wholly masked or past the end.
    normalizer = tl.where(row_lse == float("-inf"), float("inf"), row_lse)
    tl.store(expected_grad + head_index * blocks * QUERIES + queries, expected)
    tl.store(normalizers + head_index * blocks * QUERIES + queries, normalizer)
    if sinks is not None:  # a sink has no value, so the gradient of its weight is 0
        share = tl.exp2(sink_scores(sinks, mask, band, plane[0], plane[1], queries) - normalizer)
        tl.store(dsinks + head_index * q_length + queries, -share * expected, mask=queries < q_length)

    q_tile = load_tile(q, plane, first_query, column, QUERIES, WIDTH)
    q_rows = (q, plane, first_query)
    grad_rows = (grad_out, plane, first_query)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for masked in tl.static_range(2):
        for turn in tl.range(
            walk.begin if masked else walk.full_begin,
            walk.masked_end if masked else walk.full_end,
            disable_licm=masked == 1,
        ):
            first_key = (masked_step(walk, turn) if masked else turn) * KEYS
            keys = first_key + tl.arange(0, KEYS)[None, :]
            k_tile = load_tile(k, kv_plane, first_key, column, KEYS, WIDTH)
            v_tile = load_tile(v, kv_plane, first_key, 0, KEYS, VALUE_WIDTH)
            products = row_products(q_tile, k_tile, q_rows, (k, kv_plane, first_key), SLICES, PRECISION)
            v_rows = (v, kv_plane, first_key)
            grad_weights = row_products(grad_tile, v_tile, grad_rows, v_rows, VALUE_SLICES, PRECISION)
            slopes = _weights(
                products,
                normalizer[:, None],
                scaling,
                mask,
                band,
                plane,
                queries[:, None],
                keys,
                q_tile.dtype,
                masked,
            )[1]
            grad_scores = slopes * (grad_weights - expected[:, None])
            total = tl.dot(grad_scores.to(k_tile.dtype), k_tile, total, input_precision=PRECISION)
    store_tile(dq, plane, first_query, column, total * scale)


@triton.jit(do_not_specialize=["batch_parts", "parts", "splits", "heads_per_l2_group", *BAND_ARGUMENTS])
def attention_dkdv_kernel(
    grad_out: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    dk: tl.tensor_descriptor,
    dv: tl.tensor_descriptor,
    normalizers: tl.tensor,
    expected_grad: tl.tensor,
    scale: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    batch_parts: tl.tensor,
    parts: tl.tensor,
    splits: tl.tensor,
    heads_per_l2_group: tl.tensor,
    padded_q_length: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    q_length: tl.tensor,
    kv_length: tl.tensor,
    PART_HEADS: tl.constexpr,
    PADDED_PART_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A part is `PART_HEADS` query heads, and `splits` parts share a key head. dk or dv may be None.

    Scores are held as [keys, queries], so that each product's left factor is already in registers.
    A key past the end needs no mask, since it is not stored.
    """
    band = Band(lowest, highest, q_length, kv_length)
    blocks = tl.cdiv(kv_length, KEYS)
    # Where keys and values have unequally many slices, some programs repeat a slice of the narrower.
    MOST: tl.constexpr = SLICES if SLICES > VALUE_SLICES else VALUE_SLICES
    batch_part, block = banded_order(tl.program_id(0) // MOST, batch_parts, blocks, heads_per_l2_group)
    column = tl.program_id(0) % SLICES * WIDTH
    value_column = tl.program_id(0) % VALUE_SLICES * VALUE_WIDTH
    first_key = block * KEYS  # the first keys are seen by the most queries
    batch = batch_part // parts
    part = batch_part % parts
    keys = first_key + tl.arange(0, KEYS)[:, None]
    heads = part * PART_HEADS + tl.minimum(tl.arange(0, PADDED_PART_HEADS), PART_HEADS - 1)
    # A step is one block of queries of one head. One loop over both keeps the pipeline full.
    walk = walk_of(queries_seeing(mask, band, batch, heads, first_key, KEYS), QUERIES, PART_HEADS)
    kv_plane = (batch, part // splits)
    k_rows = (k, kv_plane, first_key)
    v_rows = (v, kv_plane, first_key)
    k_tile = load_tile(k, kv_plane, first_key, column, KEYS, WIDTH)
    if dk is not None:
        v_tile = load_tile(v, kv_plane, first_key, value_column, KEYS, VALUE_WIDTH)
    first_statistic = batch_part.to(tl.int64) * PART_HEADS * padded_q_length

    dk_total = tl.zeros((KEYS, WIDTH), tl.float32)
    dv_total = tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
    for masked in tl.static_range(2):
        for turn in tl.range(
            walk.begin if masked else walk.full_begin,
            walk.masked_end if masked else walk.full_end,
            disable_licm=masked == 1,
        ):
            step = masked_step(walk, turn) if masked else turn
            first_query = step // PART_HEADS * QUERIES
            head = step % PART_HEADS
            plane = (batch, part * PART_HEADS + head)
            queries = first_query + tl.arange(0, QUERIES)[None, :]
            statistics = first_statistic + tl.cast(head, tl.int64) * padded_q_length + queries
            q_tile = load_tile(q, plane, first_query, column, QUERIES, WIDTH)
            grad_tile = load_tile(grad_out, plane, first_query, value_column, QUERIES, VALUE_WIDTH)
            products = row_products(k_tile, q_tile, k_rows, (q, plane, first_query), SLICES, PRECISION)
            normalizer = tl.load(normalizers + statistics)
            weights, slopes = _weights(
                products, normalizer, scaling, mask, band, plane, queries, keys, q_tile.dtype, masked
            )
            if dv is not None:
                dv_total = tl.dot(weights.to(q_tile.dtype), grad_tile, dv_total, input_precision=PRECISION)
            if dk is not None:
                grad_rows = (grad_out, plane, first_query)
                grad_weights = row_products(v_tile, grad_tile, v_rows, grad_rows, VALUE_SLICES, PRECISION)
                grad_scores = slopes * (grad_weights - tl.load(expected_grad + statistics))
                dk_total = tl.dot(grad_scores.to(q_tile.dtype), q_tile, dk_total, input_precision=PRECISION)
    if dv is not None:
        store_tile(dv, (batch, part), first_key, value_column, dv_total)
    if dk is not None:
        store_tile(dk, (batch, part), first_key, column, dk_total * scale)
