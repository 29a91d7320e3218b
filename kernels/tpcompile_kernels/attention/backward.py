"""Attention backward, as one kernel that owns blocks of dq and one that owns blocks of dk and dv.

Both recompute the softmax. That costs two more products than adding to dq with atomics, and gives
the same bits on every run.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tpcompile_kernels.attention.masking import key_ranges, visible
from tpcompile_kernels.attention.outputs import backward_outputs
from tpcompile_kernels.attention.products import row_products
from tpcompile_kernels.attention.tiles import Tile, Tiles, choose_tiles, group_splits, heads_in_l2
from tpcompile_kernels.operands import ceil_div, readable, tiled, writable
from tpcompile_kernels.runtime import Runner, Target
from tpcompile_kernels.tile_access import at_least_once, banded_order, load_tile, store_tile

LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit(do_not_specialize=["batch_heads", "heads", "group", "band", "q_length", "kv_length"])
def attention_dq_kernel(
    grad_out: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    dq: tl.tensor_descriptor,
    lse: tl.tensor,
    lse_base2: tl.tensor,
    expected_grad: tl.tensor,
    scale: tl.tensor,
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
    """Also writes `lse_base2` and `expected_grad`, in whole blocks, for the dk and dv kernel."""
    blocks = tl.cdiv(q_length, QUERIES)
    batch_head, turn = banded_order(tl.program_id(0) // SLICES, batch_heads, blocks, band)
    first_query = (blocks - 1 - turn) * QUERIES
    column = tl.program_id(0) % SLICES * WIDTH
    plane = (batch_head // heads, batch_head % heads)
    kv_plane = (plane[0], plane[1] // group)
    queries = first_query + tl.arange(0, QUERIES)

    # The softmax-weighted mean of a row's weight gradients equals grad_out . out.
    expected = tl.zeros((QUERIES,), tl.float32)
    for index in tl.static_range(SLICES):
        grad_tile = load_tile(grad_out, plane, first_query, index * WIDTH, QUERIES, WIDTH)
        out_tile = load_tile(out, plane, first_query, index * WIDTH, QUERIES, WIDTH)
        expected += tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    head_index = batch_head.to(tl.int64)
    normalizer = tl.load(lse + head_index * q_length + queries, mask=queries < q_length, other=0.0) * LOG2_E
    tl.store(expected_grad + head_index * blocks * QUERIES + queries, expected)
    tl.store(lse_base2 + head_index * blocks * QUERIES + queries, normalizer)

    q_tile = load_tile(q, plane, first_query, column, QUERIES, WIDTH)
    q_rows = (q, plane, first_query)
    grad_rows = (grad_out, plane, first_query)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    unmasked_end, end = key_ranges(first_query, kv_length, QUERIES, KEYS, CAUSAL)
    for masked in tl.static_range(2):
        for first_key in tl.range(unmasked_end if masked else 0, end if masked else unmasked_end, KEYS):
            k_tile = load_tile(k, kv_plane, first_key, column, KEYS, WIDTH)
            v_tile = load_tile(v, kv_plane, first_key, column, KEYS, WIDTH)
            scores = row_products(q_tile, k_tile, q_rows, (k, kv_plane, first_key), SLICES, PRECISION)
            v_rows = (v, kv_plane, first_key)
            grad_weights = row_products(grad_tile, v_tile, grad_rows, v_rows, SLICES, PRECISION)
            weights = tl.exp2(scores * scale_base2 - normalizer[:, None])
            if masked:
                weights = tl.where(visible(queries, first_key, kv_length, KEYS, CAUSAL), weights, 0.0)
            grad_scores = weights * (grad_weights - expected[:, None])
            total = tl.dot(grad_scores.to(k_tile.dtype), k_tile, total, input_precision=PRECISION)
    store_tile(dq, plane, first_query, column, total * scale)


@triton.jit(do_not_specialize=["batch_parts", "parts", "splits", "band", "q_length", "kv_length"])
def attention_dkdv_kernel(
    grad_out: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    dk: tl.tensor_descriptor,
    dv: tl.tensor_descriptor,
    lse_base2: tl.tensor,
    expected_grad: tl.tensor,
    scale: tl.tensor,
    scale_base2: tl.tensor,
    batch_parts: tl.tensor,
    parts: tl.tensor,
    splits: tl.tensor,
    band: tl.tensor,
    q_length: tl.tensor,
    padded_q_length: tl.tensor,
    kv_length: tl.tensor,
    PART_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A part is `PART_HEADS` query heads, and `splits` parts share a key head. dk or dv may be None.

    Scores are held as [keys, queries], so that each product's left factor is already in registers.
    Tails need no mask: a query past the end is all zero, and a key past the end is not stored.
    """
    batch_part, block = banded_order(tl.program_id(0) // SLICES, batch_parts, tl.cdiv(kv_length, KEYS), band)
    column = tl.program_id(0) % SLICES * WIDTH
    first_key = block * KEYS  # the first keys are seen by the most queries
    batch = batch_part // parts
    part = batch_part % parts
    keys = first_key + tl.arange(0, KEYS)
    kv_plane = (batch, part // splits)
    k_rows = (k, kv_plane, first_key)
    v_rows = (v, kv_plane, first_key)
    k_tile = load_tile(k, kv_plane, first_key, column, KEYS, WIDTH)
    if dk is not None:
        v_tile = load_tile(v, kv_plane, first_key, column, KEYS, WIDTH)
    first_statistic = batch_part.to(tl.int64) * PART_HEADS * padded_q_length

    # A step is one block of queries of one head. One loop over both keeps the pipeline full.
    end = at_least_once(tl.cdiv(q_length, QUERIES) * PART_HEADS)
    begin = 0
    masked_end = 0
    if CAUSAL:
        begin = first_key // QUERIES * PART_HEADS
        masked_end = tl.minimum(end, tl.cdiv(first_key + KEYS - 1, QUERIES) * PART_HEADS)

    dk_total = tl.zeros((KEYS, WIDTH), tl.float32)
    dv_total = tl.zeros((KEYS, WIDTH), tl.float32)
    for masked in tl.static_range(2 if CAUSAL else 1):
        for step in tl.range(begin if masked else masked_end, masked_end if masked else end):
            first_query = step // PART_HEADS * QUERIES
            head = step % PART_HEADS
            plane = (batch, part * PART_HEADS + head)
            queries = first_query + tl.arange(0, QUERIES)
            statistics = first_statistic + tl.cast(head, tl.int64) * padded_q_length + queries[None, :]
            q_tile = load_tile(q, plane, first_query, column, QUERIES, WIDTH)
            grad_tile = load_tile(grad_out, plane, first_query, column, QUERIES, WIDTH)
            scores = row_products(k_tile, q_tile, k_rows, (q, plane, first_query), SLICES, PRECISION)
            weights = tl.exp2(scores * scale_base2 - tl.load(lse_base2 + statistics))
            if masked:
                weights = tl.where(keys[:, None] <= queries[None, :], weights, 0.0)
            if dv is not None:
                dv_total = tl.dot(weights.to(q_tile.dtype), grad_tile, dv_total, input_precision=PRECISION)
            if dk is not None:
                grad_rows = (grad_out, plane, first_query)
                grad_weights = row_products(v_tile, grad_tile, v_rows, grad_rows, SLICES, PRECISION)
                grad_scores = weights * (grad_weights - tl.load(expected_grad + statistics))
                dk_total = tl.dot(grad_scores.to(q_tile.dtype), q_tile, dk_total, input_precision=PRECISION)
    if dv is not None:
        store_tile(dv, (batch, part), first_key, column, dv_total)
    if dk is not None:
        store_tile(dk, (batch, part), first_key, column, dk_total * scale)


@dataclass(frozen=True)
class _Problem:
    """What both kernels read. The tensors are aligned."""

    grad_out: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    lse_base2: Tensor
    expected_grad: Tensor
    scale: float
    causal: bool

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    def arguments(self, tile: Tile, target: Target) -> dict[str, Any]:
        return {
            "grad_out": tiled(self.grad_out, tile.queries, tile.width, target),
            "q": tiled(self.q, tile.queries, tile.width, target),
            "k": tiled(self.k, tile.keys, tile.width, target),
            "v": tiled(self.v, tile.keys, tile.width, target),
            "lse_base2": self.lse_base2,
            "expected_grad": self.expected_grad,
            "scale": float(self.scale),
            "scale_base2": self.scale / math.log(2),
            "q_length": self.q.shape[2],
            "kv_length": self.k.shape[2],
            "CAUSAL": self.causal,
            **tile.arguments(self.q),
        }


def _launch_dq(runner: Runner, problem: _Problem, tile: Tile, out: Tensor, lse: Tensor, dq: Tensor) -> None:
    target = runner.target
    batch, heads, q_length, head_size = dq.shape
    runner.launch(
        attention_dq_kernel,
        batch * heads * ceil_div(q_length, tile.queries) * tile.slices(head_size),
        out=tiled(out, tile.queries, tile.width, target),
        dq=tiled(dq, tile.queries, tile.width, target),
        lse=lse,
        batch_heads=batch * heads,
        heads=heads,
        group=problem.group,
        band=heads_in_l2(target, problem.k, sharing=problem.group, limit=batch * heads),
        **problem.arguments(tile, target),
    )


def _launch_dkdv(runner: Runner, problem: _Problem, tiles: Tiles, dk: Tensor, dv: Tensor) -> None:
    target, tile = runner.target, tiles.dkdv
    batch, kv_heads, kv_length, head_size = dk.shape
    programs = batch * kv_heads * ceil_div(kv_length, tile.keys) * tile.slices(head_size)
    splits = group_splits(target, programs, problem.group)
    parts, part_heads = kv_heads * splits, problem.group // splits
    terms = (dk, dv)
    if splits > 1:
        both = dk.new_empty((2, batch, parts, kv_length, head_size), dtype=torch.float32)
        terms = (both[0], both[1])
    dk_tiles, dv_tiles = (tiled(term, tile.keys, tile.width, target) for term in terms)
    passes = [(dk_tiles, None), (None, dv_tiles)] if tiles.dk_apart_from_dv else [(dk_tiles, dv_tiles)]
    streams = heads_in_l2(target, problem.q, sharing=1, limit=batch * parts * part_heads)
    for dk_wanted, dv_wanted in passes:
        runner.launch(
            attention_dkdv_kernel,
            programs * splits,
            dk=dk_wanted,
            dv=dv_wanted,
            batch_parts=batch * parts,
            parts=parts,
            splits=splits,
            band=ceil_div(streams, part_heads),
            padded_q_length=problem.lse_base2.shape[-1],
            PART_HEADS=part_heads,
            **problem.arguments(tile, target),
        )
    if splits > 1:
        sums = both.unflatten(2, (kv_heads, splits)).sum(3)
        dk.copy_(sums[0])
        dv.copy_(sums[1])


def launch_backward(
    runner: Runner,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = backward_outputs(q, k, v)
    if q.numel() == 0 or k.numel() == 0:
        return dq.zero_(), dk.zero_(), dv.zero_()
    tiles = choose_tiles(runner.target, q, k)
    batch, heads, q_length, _ = q.shape
    padded = (batch, heads, ceil_div(q_length, tiles.dq.queries) * tiles.dq.queries)
    problem = _Problem(
        readable(grad_out),
        readable(q),
        readable(k),
        readable(v),
        lse_base2=lse.new_empty(padded),
        expected_grad=lse.new_empty(padded),
        scale=scale,
        causal=causal,
    )
    with writable(dq, dk, dv) as (dq_rows, dk_rows, dv_rows):
        _launch_dq(runner, problem, tiles.dq, readable(out), lse.contiguous(), dq_rows)
        _launch_dkdv(runner, problem, tiles, dk_rows, dv_rows)
    return dq, dk, dv
