"""The norm ops, their fakes and their domain. Matrices are [M, N], and each tensor has its own dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile_kernels.domain import DTYPES, Size, companion_declines, require, tensors_decline
from tpcompile_kernels.norm import outputs
from tpcompile_kernels.norm.backward import launch_backward
from tpcompile_kernels.norm.forward import launch_forward
from tpcompile_kernels.norm.tiles import MAX_WIDTH
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import kernel_op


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


def _check_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> None:
    require("norm_forward", norm_declines(x, residual, weight, bias))
    require("norm_forward", None if dtype in DTYPES else f"{dtype} is not bfloat16, float16 or float32")


@kernel_op
def norm_forward(
    runner: Runner,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The norm of x + residual in `dtype`, that sum, and each row's mean and reciprocal deviation.

    The sum has shape [0] without a residual, and the mean unless `centered`.
    """
    _check_forward(x, residual, weight, bias, dtype)
    return launch_forward(runner, x, residual, weight, bias, eps, centered, weight_offset, dtype)


@norm_forward.register_fake
def _fake_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    weight_offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_forward(x, residual, weight, bias, dtype)
    return outputs.forward_outputs(x, residual, centered, dtype)


def _check_backward(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    centered: bool,
) -> None:
    shape, device = summed.shape, summed.device
    require(
        "norm_backward",
        _rows_decline("summed", summed)
        or _others_decline(shape, device, grad_normed=grad_normed, grad_summed=grad_summed)
        or _others_decline(shape[1:], device, weight=weight)
        or companion_declines("rstd", rstd, shape[:1], torch.float32, device)
        or (companion_declines("mean", mean, shape[:1], torch.float32, device) if centered else None),
    )


@kernel_op
def norm_backward(
    runner: Runner,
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
    """The whole gradient of `summed`, and in fp32 those of the weight and the bias, [0] where absent."""
    _check_backward(grad_normed, grad_summed, summed, weight, mean, rstd, centered)
    return launch_backward(
        runner, grad_normed, grad_summed, summed, weight, mean, rstd, centered, weight_offset, has_bias
    )


@norm_backward.register_fake
def _fake_backward(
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
    _check_backward(grad_normed, grad_summed, summed, weight, mean, rstd, centered)
    return outputs.gradients(summed, weight is not None, has_bias)
