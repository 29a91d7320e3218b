"""Which blocks a program visits, and in which of them it can ignore the mask and the bounds.

A program owns some queries and loops over the keys, or the reverse. Its *span* is the range of keys that
any of its queries sees. Within that, the *full* span is a range that all of them see with no bias, like
FlexAttention's full blocks. Under a causal window of 100 keys, queries 128:192 have the span 29:192 and the
full span 92:129.

Spans come from the bounds alone, or from a mask's summary, which has them for each *granule* of 16 queries
or keys. Its int32 plane for one batch and head holds, in this order:

- `Spans` of keys for each granule of queries
- `Spans` of queries for each granule of keys
- the bits of each query's fp32 shift: its largest bias, or 0 if that is -inf
- zeros to the end of the last granule of queries, which keeps every `Spans` on a 16-byte boundary
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

GRANULE = tl.constexpr(16)  # divides every tile
SPAN_FIELDS = tl.constexpr(4)


class Band(NamedTuple):
    """Key index minus query index lies from `lowest` to `highest`."""

    lowest: Any
    highest: Any
    q_length: Any
    kv_length: Any


class Spans(NamedTuple):
    """No weight lies outside `begin:end`, and no score within `full_begin:full_end` is altered."""

    begin: Any
    end: Any
    full_begin: Any
    full_end: Any


class Walk(NamedTuple):
    """`Spans` in loop steps. The full steps get a loop with no mask code, and the others a second loop."""

    begin: Any
    masked_end: Any  # `end` less the number of full steps
    full_begin: Any
    full_end: Any


@triton.jit
def query_spans_at(mask: tl.tuple, band: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    query_part = tl.cdiv(band.q_length, GRANULE) * (SPAN_FIELDS + GRANULE)
    plane = tl.cast(batch * mask.summary_batch_stride + head * mask.summary_head_stride, tl.int64)
    return mask.summary + plane * (query_part + tl.cdiv(band.kv_length, GRANULE) * SPAN_FIELDS)


@triton.jit
def key_spans_at(mask: tl.tuple, band: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return query_spans_at(mask, band, batch, head) + tl.cdiv(band.q_length, GRANULE) * SPAN_FIELDS


@triton.jit
def shifts_at(mask: tl.tuple, band: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return key_spans_at(mask, band, batch, head) + tl.cdiv(band.kv_length, GRANULE) * SPAN_FIELDS


@triton.jit
def load_spans(records: tl.tensor) -> tl.tuple:
    return Spans(tl.load(records), tl.load(records + 1), tl.load(records + 2), tl.load(records + 3))


@triton.jit
def store_spans(records: tl.tensor, spans: tl.tuple, wanted: tl.tensor) -> None:
    for field in tl.static_range(SPAN_FIELDS):
        tl.store(records + field, spans[field], mask=wanted)


@triton.jit
def merged(spans: tl.tuple) -> tl.tuple:
    """The spans of a whole block, from those of its parts."""
    return Spans(tl.min(spans.begin), tl.max(spans.end), tl.max(spans.full_begin), tl.min(spans.full_end))


@triton.jit
def _between_diagonals(
    first: tl.tensor, last: tl.tensor, lowest: tl.tensor, highest: tl.tensor, length: tl.tensor
) -> tl.tuple:
    return Spans(
        tl.maximum(first + lowest, 0),
        tl.minimum(last + highest + 1, length),
        tl.maximum(last + lowest, 0),
        tl.minimum(first + highest + 1, length),
    )


@triton.jit
def keys_in_band(band: tl.tuple, first_query: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    last_query = tl.minimum(first_query + QUERIES, band.q_length) - 1
    return _between_diagonals(first_query, last_query, band.lowest, band.highest, band.kv_length)


@triton.jit
def keys_seen_by(
    mask: tl.tuple,
    band: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first_query: tl.tensor,
    QUERIES: tl.constexpr,
) -> tl.tuple:
    if mask is None:
        spans = keys_in_band(band, first_query, QUERIES)
    else:
        queries = tl.minimum(first_query + tl.arange(0, QUERIES // GRANULE) * GRANULE, band.q_length - 1)
        spans = merged(load_spans(query_spans_at(mask, band, batch, head) + queries // GRANULE * SPAN_FIELDS))
    return spans


@triton.jit
def queries_seeing(
    mask: tl.tuple,
    band: tl.tuple,
    batch: tl.tensor,
    heads: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The spans that serve all of `heads`, a vector."""
    if mask is None:
        last_key = tl.minimum(first_key + KEYS, band.kv_length) - 1
        spans = _between_diagonals(first_key, last_key, -band.highest, -band.lowest, band.q_length)
    else:
        keys = tl.minimum(first_key + tl.arange(0, KEYS // GRANULE) * GRANULE, band.kv_length - 1)
        records = key_spans_at(mask, band, batch, heads)[:, None] + (keys // GRANULE * SPAN_FIELDS)[None, :]
        spans = merged(load_spans(records))
    return spans


@triton.jit
def walk_of(spans: tl.tuple, BLOCK: tl.constexpr, STEPS: tl.constexpr) -> tl.tuple:
    """The walk over `spans` that takes `STEPS` steps for each block."""
    begin = spans.begin // BLOCK
    end = tl.where(spans.end > spans.begin, tl.cdiv(spans.end, BLOCK), begin)
    full_begin = tl.minimum(tl.maximum(tl.cdiv(spans.full_begin, BLOCK), begin), end)
    full_end = tl.minimum(tl.maximum(spans.full_end // BLOCK, full_begin), end)
    masked_end = end - (full_end - full_begin)
    return Walk(begin * STEPS, masked_end * STEPS, full_begin * STEPS, full_end * STEPS)


@triton.jit
def masked_step(walk: tl.tuple, turn: tl.tensor) -> tl.tensor:
    """The step for a turn in `begin:masked_end`, which jumps over the full steps."""
    return turn + tl.where(turn >= walk.full_begin, walk.full_end - walk.full_begin, 0)
