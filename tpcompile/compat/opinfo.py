"""PyTorch's own samples of its ops, from the installed package. Loading them takes seconds."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher

from tpcompile.errors import ShardingError


def op_infos() -> list[Any]:
    if importlib.util.find_spec("expecttest") is None:
        raise ShardingError("PyTorch's OpInfo samples need expecttest. Run `pip install expecttest`.")
    # The import would forbid the whole process to set the flags in torch.backends.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        return list(importlib.import_module("torch.testing._internal.common_methods_invocations").op_db)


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
