"""How products of queries and keys become scores, on the host. `scores` holds the device's side."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.target import Problem

BAND_ARGUMENTS = ["lowest", "highest", "q_length", "kv_length"]  # no kernel is specialised on these


class Scaling(NamedTuple):
    """A score is `gain * raw`, where `raw` is a product or, under a soft cap, `tanh(squeeze * product)`."""

    squeeze: Any
    gain: Any
    gain_base2: Any


class Mask(NamedTuple):
    """A mask and its summary as a kernel reads them. The summary's strides count whole planes."""

    elements: Any
    columns: Any  # kv_length again: here the compiler learns whether it allows wide loads
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any
    long_offsets: Any  # whether those within a plane need 64 bits, which take twice the registers
    fill: Any
    summary: Any
    summary_batch_stride: Any
    summary_head_stride: Any


class Sinks(NamedTuple):
    """The logit of each row's sink, as a kernel reads it."""

    elements: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


def _broadcast_strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def within_fp32(fill: float) -> float:
    limit = torch.finfo(torch.float32).max
    return min(max(float(fill), -limit), limit) if math.isfinite(fill) else fill


@dataclass(frozen=True)
class Scoring:
    """The arguments that all the ops share, in their order."""

    mask: Tensor | None = None
    summary: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0
    lowest: int | None = None
    highest: int | None = None
    fill: float = -math.inf
    sinks: Tensor | None = None

    def bounds(self, q_length: int, kv_length: int) -> tuple[int, int]:
        """`lowest` and `highest` as 32-bit numbers that exclude the same keys."""
        lowest = -q_length if self.lowest is None else min(max(self.lowest, -q_length), kv_length)
        highest = kv_length - 1 if self.highest is None else min(max(self.highest, -q_length), kv_length - 1)
        return lowest, highest

    def visibility_arguments(self, q_length: int, kv_length: int) -> dict[str, Any]:
        """Bounds are passed at run time, so that causal, windowed and full attention share their binaries."""
        lowest, highest = self.bounds(q_length, kv_length)
        mask = self._mask_argument()
        return dict(mask=mask, lowest=lowest, highest=highest, q_length=q_length, kv_length=kv_length)

    def arguments(self, q_length: int, kv_length: int) -> dict[str, Any]:
        cap = abs(self.softcap)
        gain = float(cap or self.scale)
        scaling = Scaling(self.scale / cap if cap else None, gain, gain / math.log(2))
        return dict(scaling=scaling, **self.visibility_arguments(q_length, kv_length))

    def sinks_argument(self) -> Sinks | None:
        return None if self.sinks is None else Sinks(self.sinks, *_broadcast_strides(self.sinks))

    def problem(self, q: Tensor, k: Tensor, v: Tensor) -> Problem:
        """What the best tile depends on."""
        batch, heads, q_length, head_size = q.shape
        _, kv_heads, kv_length, _ = k.shape
        lowest, highest = self.bounds(q_length, kv_length)
        return {
            "dtype": str(q.dtype).removeprefix("torch."),
            "head_size": head_size,
            "batch_kv_heads": batch * kv_heads,
            "group": heads // kv_heads,
            "q_length": q_length,
            "kv_length": kv_length,
            "diagonals": max(1, highest - lowest + 1),
            "mask": "none" if self.mask is None else str(self.mask.dtype).removeprefix("torch."),
            "softcap": bool(self.softcap),
            **({} if v.shape[3] == head_size else {"value_size": v.shape[3]}),
        }

    def _mask_argument(self) -> Mask | None:
        if self.mask is None:
            return None
        assert self.summary is not None, "a mask needs its summary"
        batch_stride, head_stride, row_stride, column_stride = _broadcast_strides(self.mask)
        _, _, rows, columns = self.mask.shape
        batch, heads, _ = self.summary.shape
        return Mask(
            elements=self.mask if self.mask.is_floating_point() else self.mask.view(torch.uint8),
            columns=columns,
            batch_stride=batch_stride,
            head_stride=head_stride,
            row_stride=row_stride,
            column_stride=column_stride,
            long_offsets=tl.constexpr(rows * row_stride + columns * column_stride >= 2**31),
            fill=within_fp32(self.fill),
            summary=self.summary.contiguous(),
            summary_batch_stride=heads if batch > 1 else 0,
            summary_head_stride=int(heads > 1),
        )
