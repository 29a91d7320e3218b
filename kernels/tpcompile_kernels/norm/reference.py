"""The norm ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs."""

import torch
from torch import Tensor

from ..precision import widened
from .backward import backward_outputs
from .forward import forward_outputs


def norm_forward_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normed, summed, mean, rstd = forward_outputs(x, residual, centered, dtype)
    values = widened(x if residual is None else summed.copy_(x + residual))
    if centered:
        values = values - mean.copy_(values.mean(1))[:, None]
    values = values * rstd.copy_((values.square().mean(1) + eps).rsqrt())[:, None]
    if weight is not None:
        values = values * (widened(weight) + weight_offset)
    return normed.copy_(values if bias is None else values + bias), summed, mean, rstd


def norm_backward_reference(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    centered: bool,
    weight_offset: float,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, grad_weight, grad_bias = backward_outputs(summed, weight, has_bias)
    normalized = (widened(summed) - (mean[:, None] if centered else 0)) * rstd[:, None]
    scaled = widened(grad_normed)
    if has_bias:
        grad_bias.copy_(scaled.sum(0))
    if weight is not None:
        grad_weight.copy_((scaled * normalized).sum(0))
        scaled = scaled * (widened(weight) + weight_offset)
    result = scaled - normalized * (scaled * normalized).mean(1, keepdim=True)
    if centered:
        result = result - scaled.mean(1, keepdim=True)
    result = result * rstd[:, None]
    return grad.copy_(result if grad_summed is None else result + grad_summed), grad_weight, grad_bias
