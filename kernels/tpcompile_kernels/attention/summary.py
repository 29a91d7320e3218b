"""Summarises a mask in one pass over it. `spans` describes the result."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import block_covering, ceil_div
from ..runtime import Runner
from .scores import in_band, mask_values, with_mask
from .scoring import BAND_ARGUMENTS, Scoring
from .spans import (
    GRANULE,
    SPAN_FIELDS,
    Band,
    Spans,
    key_spans_at,
    keys_in_band,
    merged,
    query_spans_at,
    shifts_at,
    store_spans,
)

# A bias this far under its row's largest leaves no weight. Scores that could make up for it
# are 32 or more apart in fp32, where a softmax means nothing.
NEGLIGIBLE = tl.constexpr(-(2.0**29))

_STEP_ELEMENTS = 4096


@triton.jit
def _empty_spans(length: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((ROWS,), tl.int32)
    return Spans(zeros + length, zeros, zeros + length, zeros + length)


@triton.jit
def _extended(
    spans: tl.tuple,
    starts: tl.tensor,
    stops: tl.tensor,
    needed: tl.tensor,
    full: tl.tensor,
    length: tl.tensor,
) -> tl.tuple:
    """Each row's spans after the next cells, `starts:stops`. The full span is the first `full` run."""
    full_begin = tl.minimum(spans.full_begin, tl.min(tl.where(full, starts, length), 1))
    breaks_run = ~full & (starts > full_begin[:, None])
    return Spans(
        tl.minimum(spans.begin, tl.min(tl.where(needed, starts, length), 1)),
        tl.maximum(spans.end, tl.max(tl.where(needed, stops, 0), 1)),
        full_begin,
        tl.minimum(spans.full_end, tl.min(tl.where(breaks_run, starts, length), 1)),
    )


@triton.jit(do_not_specialize=["heads", *BAND_ARGUMENTS])
def attention_query_spans_kernel(
    mask: tl.tuple,
    heads: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    q_length: tl.tensor,
    kv_length: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program reads the mask's rows for one granule of queries, and writes their spans and shifts."""
    band = Band(lowest, highest, q_length, kv_length)
    count = tl.cdiv(q_length, GRANULE)
    granule = tl.program_id(0) % count
    batch = tl.program_id(0) // count // heads
    head = tl.program_id(0) // count % heads
    queries = tl.minimum(granule * GRANULE + tl.arange(0, QUERIES), q_length - 1)

    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    spans = _empty_spans(kv_length, QUERIES)
    reach = keys_in_band(band, granule * GRANULE, QUERIES)
    for block in tl.range(reach.begin // KEYS, tl.cdiv(reach.end, KEYS), num_stages=2):
        keys = block * KEYS + tl.arange(0, KEYS)[None, :]
        values = mask_values(mask, band, batch, head, queries[:, None], keys)
        inside = in_band(band, queries[:, None], keys)
        bias = with_mask(tl.zeros(values.shape, tl.float32), values, mask.fill)
        bias = tl.where(inside, bias, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(bias, 1))
        begin = tl.where(peak - new_peak <= NEGLIGIBLE, kv_length, spans.begin)  # drops all so far
        peak = new_peak
        hidden = (bias == float("-inf")) | (bias - peak[:, None] <= NEGLIGIBLE)
        full = inside & ((bias == 0) if values.dtype.is_floating() else (values != 0))
        spans = Spans(begin, spans.end, spans.full_begin, spans.full_end)
        spans = _extended(spans, keys, keys + 1, ~hidden, full, kv_length)

    shift = tl.where(peak == float("-inf"), 0.0, peak)
    shifts = shifts_at(mask, band, batch, head)
    tl.store(shifts + queries, shift.to(tl.int32, bitcast=True))
    members = granule * GRANULE + tl.arange(0, GRANULE)
    tl.store(shifts + members, 0, mask=members >= q_length)
    full_end = tl.where(peak == 0, tl.minimum(spans.full_end, reach.end), 0)
    spans = merged(Spans(spans.begin, spans.end, spans.full_begin, full_end))
    store_spans(query_spans_at(mask, band, batch, head) + granule * SPAN_FIELDS, spans, None)


@triton.jit
def _load_span_records(records: tl.tensor) -> tl.tuple:
    """`load_spans` for a row of many records, with one access for each."""
    fields = tl.load(records[:, :, None] + tl.arange(0, SPAN_FIELDS)[None, None, :])
    begins, ends = tl.split(fields.reshape(1, records.shape[1], 2, 2))
    begin, full_begin = tl.split(begins)
    end, full_end = tl.split(ends)
    return Spans(begin, end, full_begin, full_end)


@triton.jit(do_not_specialize=["heads", *BAND_ARGUMENTS])
def attention_key_spans_kernel(
    mask: tl.tuple,
    heads: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    q_length: tl.tensor,
    kv_length: tl.tensor,
    QUERY_GRANULES: tl.constexpr,
    KEY_GRANULES: tl.constexpr,
) -> None:
    """Transposes the queries' spans into the keys', without reading the mask again."""
    band = Band(lowest, highest, q_length, kv_length)
    blocks = tl.cdiv(kv_length, KEY_GRANULES * GRANULE)
    batch = tl.program_id(0) // blocks // heads
    head = tl.program_id(0) // blocks % heads
    key_granules = tl.program_id(0) % blocks * KEY_GRANULES + tl.arange(0, KEY_GRANULES)
    first_keys = key_granules[:, None] * GRANULE
    key_ends = tl.minimum(first_keys + GRANULE, kv_length)

    spans = _empty_spans(q_length, KEY_GRANULES)
    count = tl.cdiv(q_length, GRANULE)
    for first in tl.range(0, count, QUERY_GRANULES):
        query_granules = tl.minimum(first + tl.arange(0, QUERY_GRANULES), count - 1)[None, :]
        seen = _load_span_records(query_spans_at(mask, band, batch, head) + query_granules * SPAN_FIELDS)
        needed = (seen.begin < key_ends) & (seen.end > first_keys)
        full = (seen.full_begin <= first_keys) & (seen.full_end >= key_ends)
        starts = query_granules * GRANULE
        spans = _extended(spans, starts, tl.minimum(starts + GRANULE, q_length), needed, full, q_length)
    records = key_spans_at(mask, band, batch, head) + key_granules * SPAN_FIELDS
    store_spans(records, spans, key_granules * GRANULE < kv_length)


def granules(length: int) -> int:
    return (length + GRANULE.value - 1) // GRANULE.value


def summary_shape(mask: Tensor, q_length: int) -> tuple[int, int, int]:
    batch, heads, _, kv_length = mask.shape
    records = granules(q_length) + granules(kv_length)
    return batch, heads, records * SPAN_FIELDS.value + granules(q_length) * GRANULE.value


def summary_output(mask: Tensor, q_length: int) -> Tensor:
    return mask.new_empty(summary_shape(mask, q_length), dtype=torch.int32)


def _without_repeats(mask: Tensor) -> Tensor:
    """Leaves one of the batches or heads that a stride of 0 repeats."""
    return mask[: 1 if mask.stride(0) == 0 else None, : 1 if mask.stride(1) == 0 else None]


def with_query_spans(runner: Runner, scoring: Scoring, q_length: int) -> Scoring:
    """`scoring` with as much of a summary as a forward pass reads."""
    if scoring.mask is None:
        return scoring
    mask = _without_repeats(scoring.mask)
    batch, heads, _, kv_length = mask.shape
    scoring = replace(scoring, mask=mask, summary=summary_output(mask, q_length))
    queries = min(GRANULE.value, triton.next_power_of_2(q_length))
    keys = _STEP_ELEMENTS // queries
    runner.launch(
        attention_query_spans_kernel,
        batch * heads * granules(q_length),
        heads=heads,
        QUERIES=queries,
        KEYS=min(keys, block_covering(kv_length)) if runner.target.is_cpu else keys,
        num_warps=4 if runner.target.amd_architecture else 8,  # 16 elements for each thread
        **scoring.visibility_arguments(q_length, kv_length),
    )
    return scoring


def launch_summary(
    runner: Runner, mask: Tensor, q_length: int, lowest: int | None, highest: int | None, fill: float
) -> Tensor:
    """Where `mask` hides or alters scores. It serves every call with this mask, these bounds and `fill`."""
    if mask.numel() == 0 or q_length == 0:
        return summary_output(mask, q_length).zero_()
    scoring = with_query_spans(runner, Scoring(mask, lowest=lowest, highest=highest, fill=fill), q_length)
    summary, kv_length, key_granules = scoring.summary, mask.shape[3], 16
    assert summary is not None
    batch, heads, _ = summary.shape
    runner.launch(
        attention_key_spans_kernel,
        batch * heads * ceil_div(granules(kv_length), key_granules),
        heads=heads,
        QUERY_GRANULES=256 if runner.target.amd_architecture else 128,  # a record for each thread
        KEY_GRANULES=key_granules,
        num_warps=4,
        **scoring.visibility_arguments(q_length, kv_length),
    )
    return summary.expand(*mask.shape[:2], -1).contiguous()
