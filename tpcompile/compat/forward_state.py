"""Private state of torch's that tracing a forward may read or change."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules import module


def global_forward_hooks() -> list[Mapping[int, Callable[..., Any]]]:
    return [module._global_forward_pre_hooks, module._global_forward_hooks]


def version_restorer(t: torch.Tensor) -> Callable[[], None]:
    """A write to a fake view of `t` bumps its version, and a later backward would then refuse it."""

    def version() -> int:
        with torch._C.DisableTorchFunction():
            return 0 if t.is_inference() else t._version

    def restore() -> None:
        if version() != before:
            torch._C._autograd._unsafe_set_version_counter((t,), (before,))

    before = version()
    return restore
