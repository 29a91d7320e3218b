"""Waits for inputs that uncompiled DTensor code has left in flight, such as a row-parallel embedding's.

AOTAutograd would unwrap them behind autograd's back, and their gradient would be lost or misrouted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpcompile.compat.adoption import AsyncCollectiveTensor, trace_as_contents_of


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: AsyncCollectiveTensor) -> torch.Tensor:
        return x.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def await_inputs(inputs: list[Any]) -> tuple[list[Any], Callable[[Any], Any]]:
    """Returns plain inputs to trace with, and a decorator for the code compiled from them."""
    positions = [i for i, x in enumerate(inputs) if isinstance(x, AsyncCollectiveTensor)]
    if not positions:
        return inputs, lambda run: run
    plain = list(inputs)
    for i in positions:
        plain[i] = trace_as_contents_of(inputs[i])
    return plain, lambda run: lambda *args: run(*_awaited(args, positions))


def _awaited(arguments: Sequence[Any], positions: list[int]) -> list[Any]:
    plain = list(arguments)
    for i in positions:
        if isinstance(plain[i], AsyncCollectiveTensor):  # Dynamo's guards also admit a plain one
            plain[i] = _Wait.apply(plain[i])
    return plain
