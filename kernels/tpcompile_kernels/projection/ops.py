"""The projection ops and their domain. x is [M, K], weights are [N, K] and biases are [N]."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..domain import companion_declines, require, shape_declines, tensors_decline
from ..operands import MAX_ROW_STRIDE
from ..runtime import Runner
from ..runtime.ops import checked_op
from .backward import (
    backward_input_output,
    backward_weight_outputs,
    launch_backward_input,
    launch_backward_weight,
)
from .forward import forward_outputs, launch_qkv
from .main_loop import MAX_PROJECTIONS
from .rotary import rotary_of
from .tiles import MAX_SKINNY_TOKENS

MIN_HEAD_SIZE, MAX_HEAD_SIZE = 16, 256


def _named(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}


def _first(reasons: Sequence[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _count_declines(name: str, tensors: Sequence[Tensor]) -> str | None:
    if not 1 <= len(tensors) <= MAX_PROJECTIONS:
        return f"there are {len(tensors)} {name}, not 1 to {MAX_PROJECTIONS}"
    return None


def matrices_decline(activations: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> str | None:
    """Activations are `[tokens, features]`, and both dimensions of a weight count features."""
    if reason := tensors_decline(2, **activations, **weights):
        return reason
    for name, matrix in {**activations, **weights}.items():
        features = matrix.shape if name in weights else matrix.shape[1:]
        if any(statically_known_true(size > MAX_ROW_STRIDE) for size in features):
            return f"{name} has more than {MAX_ROW_STRIDE} features"
    return None


def linear_declines(x: Tensor, weights: Mapping[str, Tensor]) -> str | None:
    return matrices_decline({"x": x}, weights) or _first(
        [shape_declines(name, weight, (weight.shape[0], x.shape[1])) for name, weight in weights.items()]
    )


def bias_declines(name: str, bias: Tensor | None, weight: Tensor) -> str | None:
    return companion_declines(name, bias, weight.shape[:1], weight.dtype, weight.device)


def projection_declines(x: Tensor, weights: Sequence[Tensor]) -> str | None:
    """Why the two backward ops cannot serve these projections, or None."""
    return _count_declines("weights", weights) or linear_declines(x, _named("weights", weights))


def skinny_declines(x: Tensor, weight: Tensor) -> str | None:
    """Why `skinny_forward` cannot take these tensors, or None. A symbolic token count needs a bound."""
    if reason := linear_declines(x, {"weight": weight}):
        return reason
    if not statically_known_true(x.shape[0] <= MAX_SKINNY_TOKENS):
        return f"x may have more than {MAX_SKINNY_TOKENS} tokens"
    return None


def qkv_declines(
    x: Tensor,
    weights: Sequence[Tensor],
    cos: Tensor | None = None,
    rotated: int = 0,
    head_size: int = 0,
    interleaved: bool = False,  # both conventions have the same domain
) -> str | None:
    """Why `qkv_forward` cannot take these arguments, or None."""
    if reason := projection_declines(x, weights):
        return reason
    if not 0 <= rotated <= len(weights):
        return f"{rotated} of {len(weights)} projections cannot be rotated"
    if rotated == 0:
        return None
    if not MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE or head_size % 2:
        return f"head size {head_size} is not an even number from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}"
    for name, weight in _named("weights", weights[:rotated]).items():
        if statically_known_true(weight.shape[0] % head_size != 0):
            return f"{name} has {weight.shape[0]} features, which are not whole heads of {head_size}"
    return "rotating needs cos and sin" if cos is None else _table_declines(x, cos, head_size)


def _table_declines(x: Tensor, cos: Tensor, head_size: int) -> str | None:
    if reason := tensors_decline(2, cos=cos):
        return reason
    if cos.dtype not in (torch.float32, x.dtype) or cos.device != x.device:
        return f"cos is {cos.dtype} on {cos.device}, not fp32 or x's dtype on {x.device}"
    period, size = cos.shape
    if any(map(statically_known_true, (size % 2 != 0, size == 0, size > head_size))):
        return f"cos has {size} columns, not an even number from 2 to {head_size}"
    if statically_known_true(period == 0) and statically_known_true(x.shape[0] > 0):
        return "cos has no rows"
    return None


def companions_decline(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None], cos: Tensor | None, sin: Tensor | None
) -> str | None:
    """The arguments of `qkv_forward` that only have to match others."""
    if len(biases) != len(weights):
        return f"there are {len(biases)} biases for {len(weights)} weights"
    reasons = [bias_declines(f"biases[{i}]", biases[i], weight) for i, weight in enumerate(weights)]
    if cos is not None and sin is not None:
        reasons.append(companion_declines("sin", sin, cos.shape, cos.dtype, cos.device))
    elif cos is not sin:
        reasons.append("cos and sin must be given together")
    return _first(reasons)


def qkv_forward_declines(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    rotated: int,
    head_size: int,
) -> str | None:
    return qkv_declines(x, weights, cos, rotated, head_size) or companions_decline(weights, biases, cos, sin)


def backward_input_declines(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> str | None:
    if len(grads) != len(weights):
        return f"there are {len(grads)} grads for {len(weights)} weights"
    if reason := _count_declines("grads", grads) or matrices_decline(
        _named("grads", grads), _named("weights", weights)
    ):
        return reason
    reasons = []
    for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
        reasons.append(shape_declines(f"grads[{index}]", grad, (grads[0].shape[0], weight.shape[0])))
        reasons.append(shape_declines(f"weights[{index}]", weight, (weight.shape[0], weights[0].shape[1])))
    return _first(reasons)


def backward_weight_declines(grads: Sequence[Tensor], x: Tensor) -> str | None:
    named = _named("grads", grads)
    return (
        _count_declines("grads", grads)
        or matrices_decline({"x": x, **named}, {})
        or _first([shape_declines(name, grad, (x.shape[0], grad.shape[1])) for name, grad in named.items()])
    )


@checked_op(qkv_forward_declines, forward_outputs)
def qkv_forward(
    runner: Runner,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    rotated: int,
    head_size: int,
    interleaved: bool,
) -> list[Tensor]:
    """One to three projections of x, of which the first `rotated` get RoPE after their bias.

    In each head, out[j] = y[j] * cos[j] + y[partner(j)] * sin[j], so `sin` holds the sign. The tables
    are [P, R]: token m uses row m % P, and columns from R on pass through. partner(j) is j ^ 1 if
    `interleaved`, and else (j + R / 2) % R.
    """
    return launch_qkv(runner, x, weights, biases, rotary_of(cos, sin, rotated, head_size, interleaved))


@checked_op(
    lambda x, weight, bias: linear_declines(x, {"weight": weight}) or bias_declines("bias", bias, weight),
    lambda x, weight: forward_outputs(x, [weight])[0],
)
def skinny_forward(runner: Runner, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The projection of at most `MAX_SKINNY_TOKENS` tokens."""
    require("skinny_forward", skinny_declines(x, weight))  # the fake's token count may be symbolic
    return launch_qkv(runner, x, [weight], [bias])[0]


projection_backward_input = checked_op(
    backward_input_declines, backward_input_output, "projection_backward_input"
)(launch_backward_input)
projection_backward_weight = checked_op(
    backward_weight_declines, backward_weight_outputs, "projection_backward_weight"
)(launch_backward_weight)
