"""The projection ops in plain PyTorch. They compute in fp32, or in fp64 for fp64 inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from ..precision import widened
from .backward import backward_input_output, backward_weight_outputs
from .forward import forward_outputs


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(widened(x), widened(weight), None if bias is None else widened(bias))


def partners(values: Tensor, interleaved: bool) -> Tensor:
    """Each element's partner along the last dimension."""
    if interleaved:
        return torch.stack((values[..., 1::2], values[..., ::2]), -1).flatten(-2)
    half = values.shape[-1] // 2
    return torch.cat((values[..., half:], values[..., :half]), -1)


def rope(y: Tensor, cos: Tensor, sin: Tensor, head_size: int, interleaved: bool) -> Tensor:
    """Rotates `[M, N]` by tables that have a row for each token, in the dtype that they promote to."""
    heads, size = y.unflatten(1, (y.shape[1] // head_size, head_size)), cos.shape[1]
    rotated = heads[..., :size] * cos[:, None] + partners(heads[..., :size], interleaved) * sin[:, None]
    return (rotated if size == head_size else torch.cat((rotated, heads[..., size:]), -1)).flatten(1)


def rotate_some(
    products: list[Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    rotated: int,
    head_size: int,
    interleaved: bool,
) -> list[Tensor]:
    """The epilogue of `qkv_forward`."""
    if not rotated or cos is None or sin is None:
        return products
    rows = torch.arange(products[0].shape[0], device=cos.device) % cos.shape[0]
    embedded = [rope(widened(y), cos[rows], sin[rows], head_size, interleaved) for y in products[:rotated]]
    return embedded + products[rotated:]


def qkv_forward_reference(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    rotated: int,
    head_size: int,
    interleaved: bool,
) -> list[Tensor]:
    products = [project(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    values = rotate_some(products, cos, sin, rotated, head_size, interleaved)
    return [result.copy_(y) for result, y in zip(forward_outputs(x, weights), values, strict=True)]


def skinny_forward_reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return forward_outputs(x, [weight])[0].copy_(project(x, weight, bias))


def projection_backward_input_reference(grads: list[Tensor], weights: list[Tensor]) -> Tensor:
    total = widened(torch.cat(grads, 1)) @ widened(torch.cat(weights))
    return backward_input_output(grads, weights).copy_(total)


def projection_backward_weight_reference(grads: list[Tensor], x: Tensor) -> list[Tensor]:
    pairs = zip(backward_weight_outputs(grads, x), grads, strict=True)
    return [result.copy_(widened(grad).T @ widened(x)) for result, grad in pairs]
