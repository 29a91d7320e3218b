"""The loss ops and their domain. x is [T, D] and the weight is [V, D].

The logits z are x @ weight.T + bias, and then softcap * tanh(z / softcap) unless `softcap` is 0.
A target outside 0..V-1 belongs to another rank, or to none.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..domain import companion_declines, shape_declines, tensors_decline
from ..operands import MAX_ROW_STRIDE
from ..runtime import Runner
from ..runtime.ops import checked_op
from .backward import backward_outputs, launch_backward
from .forward import forward_outputs, launch_forward
from .forward_backward import SCALES, forward_backward_outputs, launch_forward_backward


def head_loss_declines(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why the ops cannot take these tensors, or None. It adds no guard."""
    if reason := tensors_decline(2, x=x, weight=weight):
        return reason
    if statically_known_true(x.shape[1] == 0):
        return "x has no features"
    if any(statically_known_true(size > MAX_ROW_STRIDE) for size in weight.shape):
        return f"weight has a dimension longer than {MAX_ROW_STRIDE}"
    bias_reason = companion_declines("bias", bias, weight.shape[:1], x.dtype, x.device)
    return shape_declines("weight", weight, (weight.shape[0], x.shape[1])) or bias_reason


def _per_token_decline(x: Tensor, dtype: torch.dtype, **vectors: Tensor | None) -> str | None:
    reasons = (companion_declines(name, each, x.shape[:1], dtype, x.device) for name, each in vectors.items())
    return next(filter(None, reasons), None)


def _forward_declines(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> str | None:
    return head_loss_declines(x, weight, bias) or _per_token_decline(x, torch.int64, target=target)


def _scales_decline(x: Tensor, *scales: Tensor | None) -> str | None:
    return _per_token_decline(x, torch.float32, **dict(zip(SCALES, scales, strict=True)))


head_loss_forward = checked_op(_forward_declines, forward_outputs, "head_loss_forward")(launch_forward)
head_loss_backward = checked_op(
    lambda x, weight, bias, target, lse, softmax_scale, target_scale, uniform: (
        _forward_declines(x, weight, bias, target)
        or _per_token_decline(x, torch.float32, lse=lse)
        or _scales_decline(x, softmax_scale, target_scale, uniform)
    ),
    backward_outputs,
    "head_loss_backward",
)(launch_backward)


@checked_op(
    lambda x, weight, bias, picks, target, softmax_scale, target_scale, uniform: (
        _forward_declines(x, weight, bias, target)
        or _scales_decline(x, softmax_scale, target_scale, uniform)
        or _per_token_decline(x, torch.int64, picks=picks)
    ),
    forward_backward_outputs,
)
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

    The `ranks` of the process group named `group` hold the other classes. They all make this call, and gather
    once per `chunk_tokens`. `after` only keeps a compiler from moving the call before another collective.
    """
    scales = softmax_scale, target_scale, uniform

    def gather(lse: Tensor) -> Tensor:
        if group is None:
            return lse
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_gather_into_tensor(lse, ranks, group))

    return launch_forward_backward(
        runner, x, weight, bias, picks, target, scales, softcap, needs_weight, gather
    )  # type: ignore[return-value]
