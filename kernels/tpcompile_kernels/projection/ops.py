"""The projection ops and their fakes. x is [M, K], weights are [N, K] and biases are [N]."""

from torch import Tensor

from tpcompile_kernels.domain import require
from tpcompile_kernels.projection import domain, outputs
from tpcompile_kernels.projection.backward import launch_backward_input, launch_backward_weight
from tpcompile_kernels.projection.forward import launch_qkv
from tpcompile_kernels.projection.rotary import rotary_of
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import kernel_op


@kernel_op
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
    _check_qkv(x, weights, biases, cos, sin, rotated, head_size)
    rotary = rotary_of(cos, sin, rotated, head_size, interleaved)
    return launch_qkv(runner, x, weights, biases, rotary)


@qkv_forward.register_fake
def _fake_qkv(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    rotated: int,
    head_size: int,
    interleaved: bool,
) -> list[Tensor]:
    _check_qkv(x, weights, biases, cos, sin, rotated, head_size)
    return outputs.projections(x, weights)


def _check_qkv(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    rotated: int,
    head_size: int,
) -> None:
    require("qkv_forward", domain.qkv_declines(x, weights, cos, rotated, head_size))
    require("qkv_forward", domain.companions_decline(weights, biases, cos, sin))


@kernel_op
def skinny_forward(runner: Runner, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The projection of at most `MAX_SKINNY_TOKENS` tokens."""
    require("skinny_forward", domain.skinny_declines(x, weight) or domain.bias_declines("bias", bias, weight))
    return launch_qkv(runner, x, [weight], [bias])[0]


@skinny_forward.register_fake
def _fake_skinny(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The token count may be symbolic here, so it is checked when the op runs.
    require(
        "skinny_forward",
        domain.linear_declines(x, {"weight": weight}) or domain.bias_declines("bias", bias, weight),
    )
    return outputs.projections(x, [weight])[0]


@kernel_op
def projection_backward_input(runner: Runner, grads: list[Tensor], weights: list[Tensor]) -> Tensor:
    """The sum of grads[i] @ weights[i], rounded once."""
    require("projection_backward_input", domain.backward_input_declines(grads, weights))
    return launch_backward_input(runner, grads, weights)


@projection_backward_input.register_fake
def _fake_backward_input(grads: list[Tensor], weights: list[Tensor]) -> Tensor:
    require("projection_backward_input", domain.backward_input_declines(grads, weights))
    return outputs.input_gradient(grads, weights)


@kernel_op
def projection_backward_weight(runner: Runner, grads: list[Tensor], x: Tensor) -> list[Tensor]:
    """Each grads[i].T @ x."""
    require("projection_backward_weight", domain.backward_weight_declines(grads, x))
    return launch_backward_weight(runner, grads, x)


@projection_backward_weight.register_fake
def _fake_backward_weight(grads: list[Tensor], x: Tensor) -> list[Tensor]:
    require("projection_backward_weight", domain.backward_weight_declines(grads, x))
    return outputs.weight_gradients(grads, x)
