"""Launches the kernels of `gradients`."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from tpcompile_kernels.attention.gradients import attention_dkdv_kernel, attention_dq_kernel
from tpcompile_kernels.attention.outputs import backward_outputs
from tpcompile_kernels.attention.scoring import Scoring
from tpcompile_kernels.attention.tiles import Tile, choose_tile, group_splits, l2_group_size
from tpcompile_kernels.operands import ceil_div, readable, tiled, writable
from tpcompile_kernels.runtime import Runner, Target


@dataclass(frozen=True)
class _Problem:
    """What both kernels read. The tensors are aligned."""

    grad_out: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    normalizers: Tensor
    expected_grad: Tensor
    scoring: Scoring

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    def arguments(self, tile: Tile, target: Target) -> dict[str, Any]:
        return {
            "grad_out": tiled(self.grad_out, tile.queries, tile.width, target),
            "q": tiled(self.q, tile.queries, tile.width, target),
            "k": tiled(self.k, tile.keys, tile.width, target),
            "v": tiled(self.v, tile.keys, tile.width, target),
            "normalizers": self.normalizers,
            "expected_grad": self.expected_grad,
            "scale": float(self.scoring.scale),
            **self.scoring.arguments(self.q.shape[2], self.k.shape[2]),
            **tile.arguments(self.q, target),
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
        heads_per_l2_group=l2_group_size(target, problem.k, sharing=problem.group, limit=batch * heads),
        **problem.arguments(tile, target),
    )


def _launch_dkdv(runner: Runner, problem: _Problem, tile: Tile, dk: Tensor, dv: Tensor) -> None:
    target = runner.target
    batch, kv_heads, kv_length, head_size = dk.shape
    programs = batch * kv_heads * ceil_div(kv_length, tile.keys) * tile.slices(head_size)
    splits = group_splits(target, programs, problem.group)
    parts, part_heads = kv_heads * splits, problem.group // splits
    partials = (dk, dv)
    if splits > 1:
        both = dk.new_empty((2, batch, parts, kv_length, head_size), dtype=torch.float32)
        partials = (both[0], both[1])
    dk_tiles, dv_tiles = (tiled(partial, tile.keys, tile.width, target) for partial in partials)
    passes = [(dk_tiles, None), (None, dv_tiles)] if tile.dk_apart_from_dv else [(dk_tiles, dv_tiles)]
    streams = l2_group_size(target, problem.q, sharing=1, limit=batch * parts * part_heads)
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
            padded_q_length=problem.normalizers.shape[-1],
            PART_HEADS=part_heads,
            PADDED_PART_HEADS=triton.next_power_of_2(part_heads),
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
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = backward_outputs(q, k, v)
    if q.numel() == 0 or k.numel() == 0:
        return dq.zero_(), dk.zero_(), dv.zero_()
    dq_tile, dkdv_tile = (choose_tile(runner, kernel, q, k, scoring) for kernel in ("dq", "dkdv"))
    batch, heads, q_length, _ = q.shape
    padded = (batch, heads, ceil_div(q_length, dq_tile.queries) * dq_tile.queries)
    problem = _Problem(
        readable(grad_out),
        readable(q),
        readable(k),
        readable(v),
        normalizers=lse.new_empty(padded),
        expected_grad=lse.new_empty(padded),
        scoring=scoring,
    )
    with writable(dq, dk, dv) as (dq_rows, dk_rows, dv_rows):
        _launch_dq(runner, problem, dq_tile, readable(out), lse.contiguous(), dq_rows)
        _launch_dkdv(runner, problem, dkdv_tile, dk_rows, dv_rows)
    return dq, dk, dv
