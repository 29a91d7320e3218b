"""The loss ops in plain PyTorch, with all the logits. They compute in fp32, or in fp64 for fp64 inputs."""

import torch
from torch import Tensor

from ..precision import widened
from .backward import backward_outputs
from .logits import LOWEST


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float) -> Tensor:
    logits = widened(x) @ widened(weight).T
    if bias is not None:
        logits = logits + bias
    return softcap * (logits / softcap).tanh() if softcap else logits


def _is_target(target: Tensor, weight: Tensor) -> Tensor:
    return target[:, None] == torch.arange(weight.shape[0], device=target.device)


def head_loss_forward_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, softcap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    logits = _logits(x, weight, bias, softcap)
    peak = logits.amax(1) if weight.shape[0] else logits.new_full(x.shape[:1], -torch.inf)
    total = (logits - peak.clamp(min=LOWEST)[:, None]).exp().sum(1)
    return peak, total, logits.where(_is_target(target, weight), 0).sum(1), logits.sum(1)


def head_loss_backward_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    lse: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    uniform: Tensor | None,
    softcap: float,
    needs_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_weight, grad_bias = backward_outputs(x, weight, bias, needs_weight)
    logits = _logits(x, weight, bias, softcap)
    grad = softmax_scale[:, None] * (logits - lse[:, None]).exp()
    grad = grad + target_scale[:, None].where(_is_target(target, weight), 0)
    if uniform is not None:
        grad = grad + uniform[:, None]
    if softcap:
        grad = grad * (1 - (logits / softcap).square())
    if needs_weight:
        grad_weight.copy_(grad.T @ widened(x))
        if bias is not None:
            grad_bias.copy_(grad.sum(0))
    return grad_x.copy_(grad @ widened(weight)), grad_weight, grad_bias


def head_loss_forward_backward_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    picks: Tensor,
    target: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    uniform: Tensor,
    softcap: float,
    needs_weight: bool,
) -> tuple[Tensor, ...]:
    """For a whole vocabulary."""
    statistics = head_loss_forward_reference(x, weight, bias, picks, softcap)
    vectors = statistics[0] + statistics[1].log(), softmax_scale, target_scale, uniform
    return *statistics, *head_loss_backward_reference(
        x, weight, bias, target, *vectors, softcap, needs_weight
    )
