"""The loss ops, their fakes and their domain. x is [T, D] and the weight is [V, D].

The logits z are x @ weight.T + bias, and then softcap * tanh(z / softcap) unless `softcap` is 0.
A target outside 0..V-1 belongs to another rank, or to none.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tpcompile_kernels.domain import companion_declines, require, shape_declines, tensors_decline
from tpcompile_kernels.loss import outputs
from tpcompile_kernels.loss.backward import launch_backward
from tpcompile_kernels.loss.forward import launch_forward
from tpcompile_kernels.loss.together import SCALES, launch_forward_backward
from tpcompile_kernels.operands import MAX_ROW_STRIDE
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import kernel_op


def head_loss_declines(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why the ops cannot take these tensors, or None. It adds no guard."""
    if reason := tensors_decline(2, x=x, weight=weight):
        return reason
    if statically_known_true(x.shape[1] == 0):
        return "x has no features"
    if any(statically_known_true(size > MAX_ROW_STRIDE) for size in weight.shape):
        return f"weight has a dimension longer than {MAX_ROW_STRIDE}"
    return shape_declines("weight", weight, (weight.shape[0], x.shape[1])) or (
        None if bias is None else companion_declines("bias", bias, weight.shape[:1], x.dtype, x.device)
    )


def _check(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, **vectors: Tensor | None
) -> None:
    require(op, head_loss_declines(x, weight, bias))
    require(op, companion_declines("target", target, x.shape[:1], torch.int64, x.device))
    for name, vector in vectors.items():
        if vector is not None:
            require(op, companion_declines(name, vector, x.shape[:1], torch.float32, x.device))


@kernel_op
def head_loss_forward(
    runner: Runner, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, softcap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each token, in fp32: the peak of z, the sum of exp(z - peak), z[target] or 0, and the sum of z."""
    _check("head_loss_forward", x, weight, bias, target)
    return launch_forward(runner, x, weight, bias, target, softcap)


@head_loss_forward.register_fake
def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, softcap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check("head_loss_forward", x, weight, bias, target)
    return outputs.empty_statistics(x)


@kernel_op
def head_loss_backward(
    runner: Runner,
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
    """The gradients of x, the weight and the bias, the last two of shape [0] where absent or not needed.

    The gradient of z is softmax_scale * exp(z - lse) + target_scale * onehot(target) + uniform.
    """
    vectors = {"lse": lse, "softmax_scale": softmax_scale, "target_scale": target_scale, "uniform": uniform}
    _check("head_loss_backward", x, weight, bias, target, **vectors)
    return launch_backward(
        runner, x, weight, bias, target, lse, softmax_scale, target_scale, uniform, softcap, needs_weight
    )


@head_loss_backward.register_fake
def _fake_backward(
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
    vectors = {"lse": lse, "softmax_scale": softmax_scale, "target_scale": target_scale, "uniform": uniform}
    _check("head_loss_backward", x, weight, bias, target, **vectors)
    return outputs.gradients(x, weight, bias, needs_weight)


@kernel_op
def head_loss_forward_backward(
    runner: Runner,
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
    group: str | None,
    ranks: int,
    after: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The results of `head_loss_forward` for `picks`, and then those of `head_loss_backward` for `target`.

    The `ranks` of the process group named `group` hold the other words. They all make this call, and gather
    once per `chunk_tokens`. `after` only keeps a compiler from moving the call before another collective.
    """
    scales = softmax_scale, target_scale, uniform
    _check_together(x, weight, bias, picks, target, *scales)

    def gather(lse: Tensor) -> Tensor:
        if group is None:
            return lse
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_gather_into_tensor(lse, ranks, group))

    return launch_forward_backward(
        runner, x, weight, bias, picks, target, scales, softcap, needs_weight, gather
    )  # type: ignore[return-value]


def _check_together(
    x: Tensor, weight: Tensor, bias: Tensor | None, picks: Tensor, target: Tensor, *scales: Tensor
) -> None:
    op = "head_loss_forward_backward"
    _check(op, x, weight, bias, target, **dict(zip(SCALES, scales, strict=True)))
    require(op, companion_declines("picks", picks, x.shape[:1], torch.int64, x.device))


@head_loss_forward_backward.register_fake
def _fake_forward_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    _check_together(x, weight, bias, *others[:5])
    return *outputs.empty_statistics(x), *outputs.gradients(x, weight, bias, needs_weight=others[6])
