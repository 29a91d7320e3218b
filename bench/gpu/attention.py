"""Attention beside each of PyTorch's fused SDPA backends."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.gpu.contest import Computation, Contest, in_fp64
from tpcompile_kernels import attention

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class AttentionShape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = True

    @property
    def scale(self) -> float:
        return self.head_size**-0.5

    @property
    def product_flops(self) -> int:
        """Of one of the two products of forward, or the five of backward."""
        pairs = self.length * (self.length + 1) // 2 if self.causal else self.length**2
        return 2 * self.batch * self.heads * pairs * self.head_size

    def inputs(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        """q, k and v, stored as the projections leave them."""
        return [
            torch.randn(self.batch, self.length, heads, self.head_size, dtype=dtype, device=device).transpose(
                1, 2
            )
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        ]


def _sdpa(backend: SDPBackend, shape: AttentionShape, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    grouped = shape.heads != shape.kv_heads
    with sdpa_kernel(backend):
        return [scaled_dot_product_attention(q, k, v, is_causal=shape.causal, enable_gqa=grouped)]


def attention_forward(shape: AttentionShape, dtype: torch.dtype, device: str) -> Contest:
    q, k, v = shape.inputs(dtype, device)
    q64, k64, v64 = in_fp64(q, k, v)
    return Contest(
        ours=lambda: attention.attention_forward(q, k, v, shape.scale, shape.causal)[:1],
        exact=lambda: attention.attention_forward_twin(q64, k64, v64, shape.scale, shape.causal)[:1],
        peers={name: functools.partial(_sdpa, backend, shape, q, k, v) for name, backend in BACKENDS.items()},
        flops=2 * shape.product_flops,
    )


def attention_backward(shape: AttentionShape, dtype: torch.dtype, device: str) -> Contest:
    q, k, v = shape.inputs(dtype, device)
    grad_out = torch.randn_like(q)
    settings = (shape.scale, shape.causal)
    out, lse = attention.attention_forward(q, k, v, *settings)

    def exact() -> Sequence[Tensor]:
        grad64, q64, k64, v64 = in_fp64(grad_out, q, k, v)
        out64, lse64 = attention.attention_forward_twin(q64, k64, v64, *settings)
        return attention.attention_backward_twin(grad64, q64, k64, v64, out64, lse64, *settings)

    def peer(backend: SDPBackend) -> Computation:
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        forward_once = functools.cache(lambda: _sdpa(backend, shape, *leaves))
        return lambda: torch.autograd.grad(forward_once(), leaves, [grad_out], retain_graph=True)

    return Contest(
        ours=lambda: attention.attention_backward(grad_out, q, k, v, out, lse, *settings),
        exact=exact,
        peers={name: peer(backend) for name, backend in BACKENDS.items()},
        flops=5 * shape.product_flops,
    )
