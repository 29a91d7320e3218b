"""The attention ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs."""

import torch
from torch import Tensor

from tpcompile_kernels.attention.outputs import backward_outputs, forward_outputs
from tpcompile_kernels.precision import widened


def _grouped(tensor: Tensor, k: Tensor) -> Tensor:
    """[B, H, ...] as [B, Hkv, H / Hkv, ...], so that keys broadcast over their query heads."""
    kv_heads = k.shape[1]
    return widened(tensor).unflatten(1, (kv_heads, tensor.shape[1] // max(kv_heads, 1)))


def _scores(q: Tensor, k: Tensor, scale: float, causal: bool) -> Tensor:
    scores = q @ k.mT * scale
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return scores


def attention_forward_twin(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    out, lse = forward_outputs(q)
    scores = _scores(_grouped(q, k), _grouped(k, k), scale, causal)
    out.copy_((scores.softmax(-1) @ _grouped(v, k)).flatten(1, 2))
    lse.copy_(scores.logsumexp(-1).flatten(1, 2))
    return out, lse


def attention_backward_twin(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = backward_outputs(q, k, v)
    grad_out, q, k, v, out, lse = (_grouped(tensor, k) for tensor in (grad_out, q, k, v, out, lse))
    weights = (_scores(q, k, scale, causal) - lse[..., None]).exp()
    grad_scores = weights * (grad_out @ v.mT - (grad_out * out).sum(-1, keepdim=True)) * scale
    dq.copy_((grad_scores @ k).flatten(1, 2))
    dk.copy_((grad_scores.mT @ q).sum(2))
    dv.copy_((weights.mT @ grad_out).sum(2))
    return dq, dk, dv
