"""The norm ops and their domain. Matrices are [M, N], and each tensor has its own dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..domain import Size, companion_declines, dtype_declines, tensors_decline
from ..runtime.ops import checked_op
from .backward import backward_outputs, launch_backward
from .forward import forward_outputs, launch_forward
from .tiles import MAX_WIDTH


def _rows_decline(name: str, matrix: Tensor) -> str | None:
    if reason := tensors_decline(2, **{name: matrix}):
        return reason
    if statically_known_true(matrix.shape[1] > MAX_WIDTH):
        return f"{name} has more than {MAX_WIDTH} features"
    return None


def _others_decline(shape: Sequence[Size], device: torch.device, **tensors: Tensor | None) -> str | None:
    for name, tensor in tensors.items():
        if tensor is not None and (
            reason := tensors_decline(len(shape), **{name: tensor})
            or companion_declines(name, tensor, shape, tensor.dtype, device)
        ):
            return reason
    return None


def norm_declines(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> str | None:
    """Why the ops cannot take these tensors, or None. It adds no guard."""
    return (
        _rows_decline("x", x)
        or _others_decline(x.shape, x.device, residual=residual)
        or _others_decline(x.shape[1:], x.device, weight=weight, bias=bias)
    )


def _forward_declines(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> str | None:
    return norm_declines(x, residual, weight, bias) or dtype_declines(dtype)


def _backward_declines(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    centered: bool,
) -> str | None:
    shape, device = summed.shape, summed.device
    return (
        _rows_decline("summed", summed)
        or _others_decline(shape, device, grad_normed=grad_normed, grad_summed=grad_summed)
        or _others_decline(shape[1:], device, weight=weight)
        or companion_declines("rstd", rstd, shape[:1], torch.float32, device)
        or companion_declines("mean", mean if centered else None, shape[:1], torch.float32, device)
    )


norm_forward = checked_op(_forward_declines, forward_outputs, "norm_forward")(launch_forward)
norm_backward = checked_op(_backward_declines, backward_outputs, "norm_backward")(launch_backward)
