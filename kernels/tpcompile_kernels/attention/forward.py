"""Attention forward. A program owns a block of queries and streams keys through a running softmax."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.attention.masking import key_ranges, visible
from tpcompile_kernels.attention.outputs import forward_outputs
from tpcompile_kernels.attention.products import row_products
from tpcompile_kernels.attention.tiles import choose_tiles, heads_in_l2
from tpcompile_kernels.operands import ceil_div, readable, tiled, writable
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.tile_access import banded_order, load_tile, store_tile

LN_2 = tl.constexpr(math.log(2))


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "band", "q_length", "kv_length"])
def attention_forward_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    lse: tl.tensor,
    scale_base2: tl.tensor,
    batch_heads: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    band: tl.tensor,
    q_length: tl.tensor,
    kv_length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(q_length, QUERIES)
    batch_head, turn = banded_order(tl.program_id(0) // SLICES, batch_heads, blocks, band)
    first_query = (blocks - 1 - turn) * QUERIES  # the last queries see the most keys
    column = tl.program_id(0) % SLICES * WIDTH
    plane = (batch_head // heads, batch_head % heads)
    kv_plane = (plane[0], plane[1] // group)
    queries = first_query + tl.arange(0, QUERIES)
    q_rows = (q, plane, first_query)
    q_tile = load_tile(q, plane, first_query, column, QUERIES, WIDTH)

    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    denominator = tl.zeros((QUERIES,), tl.float32)
    numerator = tl.zeros((QUERIES, WIDTH), tl.float32)
    unmasked_end, end = key_ranges(first_query, kv_length, QUERIES, KEYS, CAUSAL)
    # Every query sees key 0, so `peak` is finite after the first block.
    for masked in tl.static_range(2):
        for first_key in tl.range(unmasked_end if masked else 0, end if masked else unmasked_end, KEYS):
            k_tile = load_tile(k, kv_plane, first_key, column, KEYS, WIDTH)
            scores = row_products(q_tile, k_tile, q_rows, (k, kv_plane, first_key), SLICES, PRECISION)
            if masked:
                seen = visible(queries, first_key, kv_length, KEYS, CAUSAL)
                scores = tl.where(seen, scores * scale_base2, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
            else:
                # Scaling after the maximum leaves one fused multiply-add per score.
                new_peak = tl.maximum(peak, tl.max(scores, 1) * scale_base2)
                weights = tl.exp2(scores * scale_base2 - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            denominator = denominator * decay + tl.sum(weights, 1)
            v_tile = load_tile(v, kv_plane, first_key, column, KEYS, WIDTH)
            numerator *= decay[:, None]
            numerator = tl.dot(weights.to(v_tile.dtype), v_tile, numerator, input_precision=PRECISION)

    store_tile(out, plane, first_query, column, numerator * (1 / denominator)[:, None])
    lse_row = lse + batch_head.to(tl.int64) * q_length
    tl.store(lse_row + queries, (peak + tl.log2(denominator)) * LN_2, mask=queries < q_length)


def launch_forward(
    runner: Runner, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    out, lse = forward_outputs(q)
    if q.numel() == 0 or k.numel() == 0:
        return out.zero_(), lse.fill_(-math.inf)
    if scale < 0:  # the kernel takes the maximum before it scales
        q, scale = -q, -scale
    target = runner.target
    batch, heads, q_length, head_size = q.shape
    group = heads // k.shape[1]
    tile = choose_tiles(target, q, k).forward
    with writable(out) as (out_rows,):
        runner.launch(
            attention_forward_kernel,
            batch * heads * ceil_div(q_length, tile.queries) * tile.slices(head_size),
            q=tiled(readable(q), tile.queries, tile.width, target),
            k=tiled(readable(k), tile.keys, tile.width, target),
            v=tiled(readable(v), tile.keys, tile.width, target),
            out=tiled(out_rows, tile.queries, tile.width, target),
            lse=lse,
            scale_base2=scale / math.log(2),
            batch_heads=batch * heads,
            heads=heads,
            group=group,
            band=heads_in_l2(target, k, sharing=group, limit=batch * heads),
            q_length=q_length,
            kv_length=k.shape[2],
            CAUSAL=causal,
            **tile.arguments(q),
        )
    return out, lse
