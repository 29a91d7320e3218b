"""Flash decoding: attention for a few queries over a long cache, which is split among programs.

The queries of all the heads that read one key head are the rows of one tile. A second kernel merges
the partial results in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import block_covering, ceil_div, is_aligned, readable
from ..runtime import Runner
from ..tile_access import load_tile, store_tile
from .forward import token_major_like, with_positive_scale
from .scoring import BAND_ARGUMENTS, Scoring
from .softmax import LEAST_PEAK, Queries, Stream, after_sinks, attend, finished
from .spans import GRANULE, Band, Spans, keys_in_band, load_spans, merged, query_spans_at
from .summary import with_query_spans
from .tiles import MAX_SPLITS, cache_splits, choose_tile

MAX_DECODE_QUERIES: int = GRANULE.value  # so one record of spans serves all of a head's queries


@triton.jit
def _split_of(spans: tl.tuple, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Only the visible keys are divided, so a cache that is mostly masked keeps all programs busy."""
    first_block = spans.begin // KEYS
    blocks = tl.cdiv(tl.maximum(tl.cdiv(spans.end, KEYS) - first_block, 0), splits)
    begin = (first_block + split * blocks) * KEYS
    return Spans(begin, tl.minimum(begin + blocks * KEYS, spans.end), spans.full_begin, spans.full_end)


@triton.jit(do_not_specialize=["kv_heads", "group", "splits", *BAND_ARGUMENTS])
def attention_decode_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    partials: tl.tensor_descriptor,
    lse_base2: tl.tensor,
    scaling: tl.tuple,
    mask: tl.tuple,
    sinks: tl.tuple,
    kv_heads: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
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
    """q is [B, Hkv, rows, D], `partials` [B * Hkv, splits, rows, D], `lse_base2` [B * Hkv, rows, splits]."""
    band = Band(lowest, highest, q_length, kv_length)
    row_count = group * q_length
    row_blocks = tl.cdiv(row_count, QUERIES)
    column = tl.program_id(0) % VALUE_SLICES * VALUE_WIDTH
    first_row = tl.program_id(0) // VALUE_SLICES % row_blocks * QUERIES
    split = tl.program_id(0) // VALUE_SLICES // row_blocks % splits
    batch_head = tl.program_id(0) // VALUE_SLICES // row_blocks // splits
    plane = (batch_head // kv_heads, batch_head % kv_heads)
    rows = first_row + tl.arange(0, QUERIES)
    heads = plane[1] * group + tl.minimum(rows // q_length, group - 1)
    if mask is None:
        spans = keys_in_band(band, 0, GRANULE)
    else:
        spans = merged(load_spans(query_spans_at(mask, band, plane[0], heads)))
    q_tile = load_tile(q, plane, first_row, 0, QUERIES, WIDTH)
    queries = Queries(q_tile, (q, plane, first_row), plane[0], heads[:, None], rows[:, None] % q_length)
    stream = Stream(k, v, plane, column)
    spans = _split_of(spans, split, splits, KEYS)
    state = attend(
        queries, stream, stream, spans, scaling, mask, band, KEYS, KEYS, VALUE_WIDTH, SLICES, PRECISION
    )
    partial, partial_lse = finished(after_sinks(state, queries, sinks, mask, band, split == 0))
    store_tile(partials, (batch_head, split), first_row, column, partial)
    statistics = (batch_head.to(tl.int64) * row_count + rows) * splits + split
    tl.store(lse_base2 + statistics[:, None], partial_lse, mask=rows[:, None] < row_count)


@triton.jit(do_not_specialize=["heads", "row_count", "splits", "q_length"])
def attention_merge_kernel(
    partials: tl.tensor,
    lse_base2: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    row_count: tl.tensor,
    splits: tl.tensor,
    q_length: tl.tensor,
    head_size: tl.tensor,
    partial_width: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program writes `WIDTH` columns for one query of one head."""
    slices = tl.cdiv(head_size, WIDTH)
    row = (tl.program_id(0) // slices).to(tl.int64)  # of [B, H, Lq]
    columns = tl.program_id(0) % slices * WIDTH + tl.arange(0, WIDTH)
    split = tl.arange(0, SPLITS)
    lse = tl.load(lse_base2 + row * splits + split, mask=split < splits, other=float("-inf"))
    partial_rows = (row // row_count * splits + split[:, None]) * row_count + row % row_count
    inside = (split[:, None] < splits) & (columns[None, :] < head_size)
    tile = tl.load(partials + partial_rows * partial_width + columns[None, :], mask=inside, other=0.0)
    weights = tl.exp2(lse - tl.maximum(tl.max(lse), LEAST_PEAK))
    total = tl.sum(weights)
    mean = tl.sum(tile * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    token = row // (heads * q_length) * q_length + row % q_length
    out_row = out + (token * heads + row // q_length % heads) * head_size
    tl.store(out_row + columns, mean.to(out.dtype.element_ty), mask=columns < head_size)


def _launch_merge(runner: Runner, partials: Tensor, lse_base2: Tensor, out: Tensor) -> None:
    batch, heads, q_length, head_size = out.shape
    _, splits, rows, partial_width = partials.shape
    width = block_covering(head_size) if runner.target.is_cpu else 64
    runner.launch(
        attention_merge_kernel,
        batch * heads * q_length * ceil_div(head_size, width),
        partials=partials,
        lse_base2=lse_base2,
        out=out,
        heads=heads,
        row_count=rows,
        splits=splits,
        q_length=q_length,
        head_size=head_size,
        partial_width=partial_width,
        SPLITS=MAX_SPLITS,
        WIDTH=width,
        num_warps=4,
    )


def launch_decode(runner: Runner, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Makes its own summary of the mask."""
    out = token_major_like(q, v)
    if q.numel() == 0 or k.numel() == 0:
        return out.zero_()
    target = runner.target
    batch, heads, q_length, head_size = q.shape
    _, kv_heads, kv_length, _ = k.shape
    rows = heads // kv_heads * q_length
    tile = choose_tile(runner, "decode", q, k, v, scoring)
    q, scoring = with_positive_scale(q, with_query_spans(runner, scoring, q_length))
    packed = readable(q.reshape(batch, kv_heads, rows, head_size))
    v = readable(v)
    programs = batch * kv_heads * ceil_div(rows, tile.queries) * tile.slices(v)
    lowest, highest = scoring.bounds(q_length, kv_length)
    splits = cache_splits(target, tile, programs, keys=min(kv_length, q_length + highest) - max(0, lowest))
    shape = (batch * kv_heads, splits, rows, v.shape[3])
    in_place = splits == 1 and q_length == 1 and is_aligned(out)
    partials = (
        out.view(shape) if in_place else q.new_empty(shape, dtype=q.dtype if splits == 1 else torch.float32)
    )
    lse_base2 = q.new_empty((batch * kv_heads, rows, splits), dtype=torch.float32)
    runner.launch(
        attention_decode_kernel,
        programs * splits,
        q=tile.over(packed, tile.queries, target),
        k=tile.over(readable(k), tile.keys, target),
        v=tile.over(v, tile.keys, target),
        partials=tile.over(partials, tile.queries, target),
        sinks=scoring.sinks_argument(),
        lse_base2=lse_base2,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        splits=splits,
        **scoring.arguments(q_length, kv_length),
        **tile.arguments(q, v, target),
    )
    if splits > 1:
        _launch_merge(runner, partials, lse_base2, out)
    elif not in_place:
        out.copy_(partials.view(batch, heads, q_length, -1)[..., : out.shape[3]])
    return out
