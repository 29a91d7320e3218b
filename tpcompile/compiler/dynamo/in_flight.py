"""Waits for inputs that uncompiled DTensor code has left in flight, such as a row-parallel embedding's.

AOTAutograd would unwrap them behind autograd's back, and their gradient would be lost or misrouted.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tpcompile.compat.adoption import AsyncCollectiveTensor, trace_as_contents_of

from .compilation import Compilation, Run


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: AsyncCollectiveTensor) -> torch.Tensor:
        return x.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def trace_awaited_inputs(compilation: Compilation) -> None:
    compilation.inputs = inputs = list(compilation.inputs)
    for i, x in enumerate(inputs):
        if isinstance(x, AsyncCollectiveTensor):
            inputs[i] = trace_as_contents_of(x)
            compilation.call.awaited_inputs.append(i)


def await_inputs(compilation: Compilation, run: Run) -> Run:
    positions = compilation.call.awaited_inputs
    return (lambda *args: run(*awaited(args, positions))) if positions else run


def awaited(arguments: Sequence[Any], positions: list[int]) -> list[Any]:
    plain = list(arguments)
    for i in positions:
        if isinstance(plain[i], AsyncCollectiveTensor):  # Dynamo's guards also admit a plain one
            plain[i] = _Wait.apply(plain[i])
    return plain
