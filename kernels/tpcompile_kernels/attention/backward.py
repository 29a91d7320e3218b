"""Launches the kernels of `gradients`."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..operands import ceil_div, readable, writable
from ..runtime import Runner
from .forward import row_statistics, token_major_like
from .gradients import attention_dkdv_kernel, attention_dq_kernel
from .scoring import Scoring
from .tiles import Tile, choose_tile, group_splits, l2_group_size


def _launch_dkdv(
    runner: Runner, tile: Tile, q: Tensor, dk: Tensor, dv: Tensor, shared: dict[str, Any]
) -> None:
    target, group = runner.target, q.shape[1] // dk.shape[1]
    batch, kv_heads, kv_length, _ = dk.shape
    programs = batch * kv_heads * ceil_div(kv_length, tile.keys) * max(map(tile.slices, (dk, dv)))
    splits = group_splits(target, programs, group)
    parts, part_heads = kv_heads * splits, group // splits
    partials, sizes = (dk, dv), [dk.shape[3], dv.shape[3]]
    if splits > 1:
        both = dk.new_empty((batch, parts, kv_length, sum(sizes)), dtype=torch.float32)
        partials = (both[..., : sizes[0]], both[..., sizes[0] :])
    dk_tiles, dv_tiles = (tile.over(partial, tile.keys, target) for partial in partials)
    passes = [(dk_tiles, None), (None, dv_tiles)] if tile.dk_apart_from_dv else [(dk_tiles, dv_tiles)]
    streams = l2_group_size(target, q, sharing=1, limit=batch * parts * part_heads)
    for dk_wanted, dv_wanted in passes:
        runner.launch(
            attention_dkdv_kernel,
            programs * splits,
            dk=dk_wanted,
            dv=dv_wanted,
            batch_parts=batch * parts,
            parts=parts,
            splits=splits,
            heads_per_l2_group=ceil_div(streams, part_heads),
            padded_q_length=shared["normalizers"].shape[-1],
            PART_HEADS=part_heads,
            PADDED_PART_HEADS=triton.next_power_of_2(part_heads),
            **shared,
        )
    if splits > 1:
        sums = both.unflatten(1, (kv_heads, splits)).sum(2).split(sizes, 3)
        dk.copy_(sums[0])
        dv.copy_(sums[1])


def backward_outputs(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> list[Tensor]:
    gradients = [token_major_like(x, x) for x in (q, k, v)]
    return gradients if sinks is None else [*gradients, row_statistics(q)]


def launch_backward(
    runner: Runner,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
) -> list[Tensor]:
    dq, dk, dv, *dsinks = gradients = backward_outputs(q, k, v, scoring.sinks)
    if q.numel() == 0 or k.numel() == 0:
        return [gradient.zero_() for gradient in gradients]
    dq_tile, dkdv_tile = (choose_tile(runner, kernel, q, k, v, scoring) for kernel in ("dq", "dkdv"))
    grad_out, q, k, v = map(readable, (grad_out, q, k, v))
    target, (batch, heads, q_length, _), group = runner.target, q.shape, q.shape[1] // k.shape[1]
    padded = (batch, heads, ceil_div(q_length, dq_tile.queries) * dq_tile.queries)
    normalizers, expected_grad = lse.new_empty(padded), lse.new_empty(padded)

    def shared_arguments(tile: Tile) -> dict[str, Any]:
        return {
            "grad_out": tile.over(grad_out, tile.queries, target),
            "q": tile.over(q, tile.queries, target),
            "k": tile.over(k, tile.keys, target),
            "v": tile.over(v, tile.keys, target),
            "normalizers": normalizers,
            "expected_grad": expected_grad,
            "scale": float(scoring.scale),
            **scoring.arguments(q_length, k.shape[2]),
            **tile.arguments(q, v, target),
        }

    with writable(dq, dk, dv) as (dq_rows, dk_rows, dv_rows):
        runner.launch(
            attention_dq_kernel,
            batch * heads * ceil_div(q_length, dq_tile.queries) * dq_tile.slices(q),
            out=dq_tile.over(readable(out), dq_tile.queries, target),
            dq=dq_tile.over(dq_rows, dq_tile.queries, target),
            sinks=scoring.sinks_argument(),
            dsinks=dsinks[0] if dsinks else None,
            lse=lse.contiguous(),
            batch_heads=batch * heads,
            heads=heads,
            group=group,
            heads_per_l2_group=l2_group_size(target, k, sharing=group, limit=batch * heads),
            **shared_arguments(dq_tile),
        )
        _launch_dkdv(runner, dkdv_tile, q, dk_rows, dv_rows, shared_arguments(dkdv_tile))
    return gradients
