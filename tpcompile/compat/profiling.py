"""Events for PyTorch's profiler."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast


def profiled(name: str, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """Unlike `record_function`'s, this event shows the shapes and dtypes of `tensors`, as an op's does."""
    return _RecordFunctionFast(name, list(tensors))
