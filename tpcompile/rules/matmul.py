"""Matrix products, convolutions and pooling."""

from typing import Any

import torch

from .call import Call
from .local import Local
from .rule import Rule, rule, trailing

aten = torch.ops.aten


@rule(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def matmul(call: Call) -> Rule:
    batch = "b" * (call.result.ndim - 2)
    factors, result = [batch + "mk", batch + "kn"], batch + "mn"
    if len(call.operands) == 2:
        return Rule.of(call, factors, [result], linear=[[0], [1]], is_contraction=True)
    return Rule.of(
        call,
        [trailing(result, call.operands[0]), *factors],
        [result],
        whole="" if call.named["beta"] == 1 else "k",
        linear=[[0, 1], [0, 2]],
        addend=0,
        is_contraction=True,
    )


def _convolution_labels(call: Call) -> dict[str, list[str | None]]:
    space: list[str | None] = [None] * (call.named["input"].ndim - 2)
    plain = call.named["groups"] == 1 and not call.named["transposed"]
    channels = "out" if plain else None
    return {
        "input": ["batch", None, *space],
        "weight": [channels, None, *space],
        "bias": [channels],
        "output": ["batch", channels, *space],
    }


@rule(aten.convolution.default)
def convolution(call: Call) -> Rule:
    labels = _convolution_labels(call)
    operands = [labels[name] for name in ("input", "weight", "bias")[: len(call.operands)]]
    return Rule.of(call, operands, [labels["output"]], is_contraction=True)


def _convolution_backward_locally(local: Local) -> Any:
    has_bias = local.call.results[2] is not None
    return local.call.run(bias_sizes=local.shape(2) if has_bias else None)


@rule(aten.convolution_backward.default)
def convolution_backward(call: Call) -> Rule:
    labels = _convolution_labels(call)
    gradients = zip(("input", "weight", "bias"), call.results, strict=True)
    return Rule.of(
        call,
        [labels["output"], labels["input"], labels["weight"]],
        [None if gradient is None else labels[name] for name, gradient in gradients],
        local=_convolution_backward_locally,
        is_contraction=True,
    )


@rule(aten.avg_pool2d.default, aten.avg_pool2d_backward.default)
@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default)
def pooling(call: Call) -> Rule:
    labels = [*range(call.result.ndim - 2), None, None]
    return Rule.of(call, [labels] * len(call.operands), [labels])
