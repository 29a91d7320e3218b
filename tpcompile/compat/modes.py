"""Switches between real, fake, functional, profiled and traced execution."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import profiler as autograd_profiler
from torch.utils._python_dispatch import _disable_current_modes

below_autograd = torch._C._AutoDispatchBelowAutograd
without_function_overrides = torch._C.DisableTorchFunction  # those of modes too
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


@contextlib.contextmanager
def on_fake_tensors(mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops as they appear in a traced graph, whatever autograd or autocast state is ambient."""
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Computes values in the middle of a compile, whatever modes are ambient."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),  # it would hold the GIL in a wait, and gloo's threads need that
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def is_plain_or_fake(kind: type) -> bool:
    """Of the types that a dispatch mode is told of."""
    return kind in (torch.Tensor, FakeTensor)


def dynamo_traces_rnns() -> bool:
    return torch._dynamo.config.allow_rnn


def is_profiling() -> bool:
    return autograd_profiler._is_profiler_enabled


def profiled(name: str, tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Unlike `record_function`'s, this event shows the shapes and dtypes of `tensors`, as an op's does."""
    return _RecordFunctionFast(name, list(tensors))


def functional(x: torch.Tensor) -> torch.Tensor:
    """For use while `functionalizing`."""
    return torch._to_functional_tensor(x.detach()).requires_grad_(x.requires_grad)


@contextlib.contextmanager
def functionalizing() -> Iterator[None]:
    """A dispatch mode then sees what AOTAutograd traces: no op writes in place, in forward or backward."""
    torch._enable_functionalization(reapply_views=True)
    try:
        with enable_python_dispatcher():
            yield
    finally:
        torch._disable_functionalization()
