"""Attention as a model uses it, for tuning, benchmarks and offline compiles."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..flash import flash_takes_window, window_forward
from ..runtime import Runner
from ..workload import Forward, Workload
from .backward import launch_backward
from .decode import MAX_DECODE_QUERIES, launch_decode
from .forward import launch_forward
from .reference import band_mask
from .scoring import Scoring
from .summary import launch_summary

_FLOAT_MASKS = ("additive", "bias")
_DENSE_MASKS = ("bool", *_FLOAT_MASKS)
_SHALLOW_FILL = -65504.0
_MASKS = ("none", "padding", *_DENSE_MASKS)


@dataclass(frozen=True, kw_only=True)
class AttentionWorkload(Workload):
    """The last query lines up with the last key, and a mask pads up to an eighth of the keys.

    A "bool", "additive" or "bias" mask is [B, 1, Lq, Lk] and always causal. It also holds the window, so the
    kernels get no bounds. An "additive" one hides with the dtype's lowest number. A "bias" stands for any
    other floats, under which no block can be skipped. `plain` hands SDPA bool masks as they are, like models.

    `fused` summarises the mask in each call, which a model does once for all layers.
    """

    name = "attention"

    batch: int
    heads: int
    kv_heads: int
    q_length: int
    kv_length: int
    head_size: int
    causal: bool
    window: int = 0
    mask: str = "none"
    softcap: float = 0.0
    value_size: int | None = None  # if it is not `head_size`
    sinks: str | None = None  # the dtype of one learned sink for each head

    def __post_init__(self) -> None:
        if self.mask not in _MASKS:
            raise ValueError(f"mask is {self.mask!r}, not one of {', '.join(_MASKS)}")

    @property
    def _bounds(self) -> tuple[int, int]:
        diagonal = self.kv_length - self.q_length
        reach = self.window - 1 if self.window else self.q_length + self.kv_length
        return diagonal - reach, diagonal if self.causal or self.mask in _DENSE_MASKS else diagonal + reach

    @property
    def _sees_all(self) -> bool:
        lowest, highest = self._bounds
        return lowest <= 1 - self.q_length and highest >= self.kv_length - 1

    def _lengths(self, device: torch.device) -> Tensor:
        """The keys before each sequence's padding, which leaves every query a key."""
        most = 0 if self.mask == "none" else min(self.kv_length // 8, (self.window or self.kv_length) - 1)
        return self.kv_length - torch.arange(1, self.batch + 1, device=device) * most // max(self.batch, 1)

    @property
    def _value_size(self) -> int:
        return self.value_size or self.head_size

    def _stored(self, heads: int, length: int, size: int, device: torch.device) -> Tensor:
        shape = (self.batch, length, heads, size)
        return torch.randn(shape, dtype=self.torch_dtype, device=device).transpose(1, 2)

    def inputs(self, device: torch.device) -> list[Tensor]:
        """q, k and v, then the sinks and the mask where there are any."""
        sizes = [(self.kv_heads, self.kv_length, size) for size in (self.head_size, self._value_size)]
        tensors = [
            self._stored(*size, device) for size in [(self.heads, self.q_length, self.head_size), *sizes]
        ]
        if self.sinks:
            tensors.append(torch.randn(self.heads, dtype=getattr(torch, self.sinks), device=device))
        tensors = [tensor.requires_grad_(self.training) for tensor in tensors]
        if self.mask == "none":
            return tensors
        mask = torch.arange(self.kv_length, device=device) < self._lengths(device)[:, None, None, None]
        if self.mask in _DENSE_MASKS:
            mask = mask & band_mask(self.q_length, self.kv_length, *self._bounds, device)
        if self.mask in _FLOAT_MASKS:
            fill = _SHALLOW_FILL if self.mask == "bias" else torch.finfo(self.torch_dtype).min
            mask = torch.zeros_like(mask, dtype=self.torch_dtype).masked_fill(~mask, fill)
        return [*tensors, mask]

    def _whole_mask(self, q: Tensor, mask: Tensor | None) -> Tensor | None:
        """The mask with the bounds in it."""
        if mask is not None:
            mask = mask.to(q.dtype if self.mask in _FLOAT_MASKS else torch.bool)
        if self.mask in _DENSE_MASKS or self._sees_all:
            return mask
        inside = band_mask(self.q_length, self.kv_length, *self._bounds, q.device)
        return inside if mask is None else inside & mask

    def _sinks_and_mask(self, others: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None]:
        return others[0][None, :, None] if self.sinks else None, None if self.mask == "none" else others[-1]

    @property
    def _suits_sdpa(self) -> bool:
        return not self.softcap and not self.sinks

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, *others = inputs
        sinks, mask = self._sinks_and_mask(others)
        square = self.q_length == self.kv_length
        if self.causal and square and mask is None and self._suits_sdpa:  # as the compiler leaves it
            if not 0 < self.window < self.kv_length:
                return [scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)]
            if flash_takes_window(q, k, v):
                return window_forward(q, k, v, self.window, self.head_size**-0.5)[:1]
        mask = self._whole_mask(q, mask)
        if self._suits_sdpa:
            return [scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)]
        k, v = (tensor.repeat_interleave(self.heads // self.kv_heads, dim=1) for tensor in (k, v))
        scores = q @ k.mT * self.head_size**-0.5
        scores = self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
        if sinks is None:
            return [scores.softmax(-1) @ v]
        logits = torch.cat([scores, sinks.expand(q.shape[:3])[..., None]], -1)
        return [logits.softmax(-1)[..., :-1].to(v.dtype) @ v]

    def _scoring(self, others: Sequence[Tensor]) -> Scoring:
        sinks, mask = self._sinks_and_mask(others)
        lowest, highest = (None, None) if self.mask in _DENSE_MASKS else self._bounds
        return Scoring(mask, None, self.head_size**-0.5, self.softcap, lowest, highest, sinks=sinks)

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        q, k, v, *others = (tensor.detach() for tensor in inputs)
        scoring = self._scoring(others)
        if scoring.mask is not None:
            summary = launch_summary(
                runner, scoring.mask, self.q_length, scoring.lowest, scoring.highest, scoring.fill
            )
            scoring = replace(scoring, summary=summary)
        out, lse = launch_forward(runner, q, k, v, scoring)
        gradients = launch_backward(runner, grads[0], q, k, v, out, lse, scoring) if self.training else []
        return [out, *gradients[:3], *(rows.sum((0, 2)).to(others[0].dtype) for rows in gradients[3:])]

    def baselines(self) -> Mapping[str, Forward]:
        baselines: dict[str, Forward] = {}
        if self._suits_sdpa:
            if self.mask == "none" and not self.value_size and (self._sees_all or not self.window):
                baselines["flash"] = self._flash
            baselines["cudnn"] = self._cudnn
        return {**baselines, "flex": self._flex()}

    def _flash(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        from torch.nn.attention.bias import causal_lower_right  # importing it loads Dynamo

        bias = None if self._sees_all else causal_lower_right(self.q_length, self.kv_length)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return [scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)]

    def _cudnn(self, *inputs: Tensor) -> Sequence[Tensor]:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return self.plain(*inputs)

    def _flex(self) -> Forward:
        """It computes the mask from indices and never reads it, as its users would have it do."""
        from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

        compiled: Any = torch.compile(flex_attention, dynamic=False)
        (lowest, highest), softcap = self._bounds, self.softcap
        padded, windowed = self.mask != "none", self.window > 0

        @functools.cache
        def block_mask(device: torch.device) -> Any:
            lengths = self._lengths(device)

            def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                seen = key - query <= highest
                seen = seen & (key - query >= lowest) if windowed else seen
                return seen & (key < lengths[batch]) if padded else seen

            if self._sees_all and not padded:
                return None
            batch = self.batch if padded else None
            return create_block_mask(visible, batch, None, self.q_length, self.kv_length, device=device)

        def capped(score: Tensor, *_: Tensor) -> Tensor:
            return softcap * torch.tanh(score / softcap)

        def forward(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Sequence[Any]:
            sinks, _ = self._sinks_and_mask(others)
            functions = capped if softcap else None, block_mask(q.device)
            wanted = AuxRequest(lse=sinks is not None)
            out, aux = compiled(q, k, v, *functions, enable_gqa=True, return_aux=wanted)
            return [out if sinks is None else (out * (aux.lse - sinks).sigmoid()[..., None]).to(out.dtype)]

        return forward

    def _visible(self) -> tuple[Tensor, Tensor]:
        """Where each query's keys begin, as [Lq], and end, as [B, Lq]."""
        (lowest, highest), cpu = self._bounds, torch.device("cpu")
        queries = torch.arange(self.q_length, device=cpu)
        return (queries + lowest).clamp(min=0), torch.minimum(
            queries + highest + 1, self._lengths(cpu)[:, None]
        )

    @property
    def flops(self) -> int:
        begins, ends = self._visible()
        passes, columns = 3 if self.training else 1, self.head_size + self._value_size
        return 2 * passes * self.heads * columns * int((ends - begins).clamp(min=0).sum())

    @property
    def moved_bytes(self) -> int:
        begins, ends = self._visible()
        keys = int((ends[:, -1:] - begins[:1]).clamp(min=0).sum())
        rows = self.batch * self.heads * self.q_length + self.kv_heads * keys
        itemsize = self.torch_dtype.itemsize
        mask_rows = {"none": 0, "padding": 1, "bool": self.q_length}.get(self.mask, self.q_length * itemsize)
        passes = 3 if self.training else 1  # backward reads all four again and moves their gradients
        columns = self.head_size + self._value_size
        return passes * rows * columns * itemsize + self.batch * mask_rows * self.kv_length


@dataclass(frozen=True, kw_only=True)
class DecodeWorkload(AttentionWorkload):
    """k and v are a cache, stored as [B, Hkv, Lk, D]."""

    name = "decode"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.training or self.q_length > MAX_DECODE_QUERIES:
            raise ValueError(f"decoding is inference with at most {MAX_DECODE_QUERIES} queries")

    def inputs(self, device: torch.device) -> list[Tensor]:
        q, k, v, *others = super().inputs(device)
        return [q, k.contiguous(), v.contiguous(), *others]

    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        q, k, v, *others = inputs
        return [launch_decode(runner, q, k, v, self._scoring(others))]
