"""The projection ops. x is [M, K], weights are [N, K] and biases are [N]."""

from torch import Tensor

from tpcompile_kernels.domain import require
from tpcompile_kernels.projection import domain
from tpcompile_kernels.projection.backward import (
    backward_input_output,
    backward_weight_outputs,
    launch_backward_input,
    launch_backward_weight,
)
from tpcompile_kernels.projection.forward import forward_outputs, launch_qkv
from tpcompile_kernels.projection.rotary import rotary_of
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.runtime.ops import checked_op


@checked_op(domain.qkv_forward_declines, forward_outputs)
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
    lambda x, weight, bias: (
        domain.linear_declines(x, {"weight": weight}) or domain.bias_declines("bias", bias, weight)
    ),
    lambda x, weight: forward_outputs(x, [weight])[0],
)
def skinny_forward(runner: Runner, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The projection of at most `MAX_SKINNY_TOKENS` tokens."""
    require("skinny_forward", domain.skinny_declines(x, weight))  # the fake's token count may be symbolic
    return launch_qkv(runner, x, [weight], [bias])[0]


projection_backward_input = checked_op(
    domain.backward_input_declines, backward_input_output, "projection_backward_input"
)(launch_backward_input)
projection_backward_weight = checked_op(
    domain.backward_weight_declines, backward_weight_outputs, "projection_backward_weight"
)(launch_backward_weight)
