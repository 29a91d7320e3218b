"""The attention ops, their fakes and their domain."""

import torch
from torch import Tensor

from tpcompile_kernels.attention.backward import launch_backward
from tpcompile_kernels.attention.forward import launch_forward
from tpcompile_kernels.attention.outputs import backward_outputs, forward_outputs
from tpcompile_kernels.domain import companion_declines, require, shape_declines, tensors_decline
from tpcompile_kernels.runtime import runner_for

MIN_HEAD_SIZE = 16
MAX_HEAD_SIZE = 256


def attention_declines(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why the ops cannot take these tensors, or None. It may guard on head counts and size only."""
    if reason := tensors_decline(4, q=q, k=k, v=v):
        return reason
    batch, heads, _, head_size = q.shape
    _, kv_heads, kv_length, _ = k.shape
    if not MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE:
        return f"head size {head_size} is outside {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}"
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"{heads} query heads are not a multiple of {kv_heads} key heads"
    kv_shape = (batch, kv_heads, kv_length, head_size)
    return shape_declines("k", k, kv_shape) or shape_declines("v", v, kv_shape)


def _backward_declines(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> str | None:
    return (
        attention_declines(q, k, v)
        or companion_declines("grad_out", grad_out, q.shape, q.dtype, q.device)
        or companion_declines("out", out, q.shape, q.dtype, q.device)
        or companion_declines("lse", lse, q.shape[:3], torch.float32, q.device)
    )


@torch.library.custom_op("tpcompile_kernels::attention_forward", mutates_args=())
def attention_forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.T) @ v, and the natural log of each row's softmax denominator.

    q is [B, H, Lq, D], and k and v are [B, Hkv, Lk, D]. If `causal`, query i sees keys 0 to i.
    """
    require("attention_forward", attention_declines(q, k, v))
    return launch_forward(runner_for(q.device), q, k, v, scale, causal)


@attention_forward.register_fake
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    require("attention_forward", attention_declines(q, k, v))
    return forward_outputs(q)


@torch.library.custom_op("tpcompile_kernels::attention_backward", mutates_args=())
def attention_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, given the results of `attention_forward`. Deterministic."""
    require("attention_backward", _backward_declines(grad_out, q, k, v, out, lse))
    return launch_backward(runner_for(q.device), grad_out, q, k, v, out, lse, scale, causal)


@attention_backward.register_fake
def _fake_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    require("attention_backward", _backward_declines(grad_out, q, k, v, out, lse))
    return backward_outputs(q, k, v)
