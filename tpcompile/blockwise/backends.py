"""PyTorch's attention kernels behind one signature, with the log-sum-exp that SDPA keeps to itself.

Tensors are [batch, heads, length, head size]. `bias` is added to the scores, and broadcasts against them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tpcompile.compat import aten
from tpcompile.shards import pad_end

# Of the memory-efficient kernels, in elements. AMD's take the log-sum-exp with no padding.
_BIAS_ALIGNMENT, _LSE_ALIGNMENT = 16, 1 if torch.version.hip else 32


class Backend(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]  # (q, k, v, bias, scale) gives (out, lse)
    backward: Callable[..., tuple[Tensor, ...]]  # (grad_out, q, k, v, out, lse, bias, scale) gives three


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)


def _cpu_backward(*tensors: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(*tensors, 0.0, False, attn_mask=bias, scale=scale)


def _efficient_operands(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    """These kernels take no grouped heads, and a bias only at full size with aligned rows."""
    if (members := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(members, 1), v.repeat_interleave(members, 1)
    if bias is not None:
        keys = k.shape[2]
        padded = pad_end(bias.expand(-1, -1, -1, keys).contiguous(), 3, -keys % _BIAS_ALIGNMENT)
        bias = padded[..., :keys].expand(*q.shape[:3], keys)
    return [q, k, v, bias]


def _efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    operands = _efficient_operands(q, k, v, bias)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(*operands, True, scale=scale)
    return out, lse[..., : q.shape[2]]


def _efficient_backward(*tensors: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    grad_out, q, k, v, out, lse = tensors
    lse = torch.constant_pad_nd(lse, [0, -lse.shape[2] % _LSE_ALIGNMENT], torch.inf).contiguous()
    out = out.transpose(1, 2).contiguous().transpose(1, 2)  # as forward lays it out
    no_seed = torch.empty((), dtype=torch.int64, device="cpu")
    operands = (grad_out, *_efficient_operands(q, k, v, bias), out, lse, no_seed, no_seed)
    dq, *repeated, _ = aten._scaled_dot_product_efficient_attention_backward(
        *operands, 0.0, [True, True, True, False], scale=scale
    )
    return dq, *(x.unflatten(1, (k.shape[1], -1)).sum(2, dtype=lse.dtype) for x in repeated)


def backend_for(q: Tensor) -> Backend:
    return (
        Backend(_cpu_forward, _cpu_backward) if q.is_cpu else Backend(_efficient_forward, _efficient_backward)
    )
