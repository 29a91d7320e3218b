"""A hook that Dynamo can trace, in place of the one that `enable_input_require_grads` puts on embeddings."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tpcompile.compat.hooks import forward_hooks

_THEIRS = "PreTrainedModel.enable_input_require_grads.<locals>."
# In a graph, a tensor can come to require a gradient only from an input that does.
_LEAF = torch.zeros((), device="cpu", requires_grad=True)


def replace_input_hooks(module: nn.Module) -> None:
    """The keys stay, so the handles that transformers holds still remove them."""
    hooks = forward_hooks(module)
    for key, hook in list(hooks.items()):
        if getattr(hook, "__qualname__", "").startswith(_THEIRS):
            hooks[key] = require_gradient


def with_traceable_hooks(inner: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inner)
    def enable_input_require_grads(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        inner(self, *args, **kwargs)
        self.apply(replace_input_hooks)

    return enable_input_require_grads


def require_gradient(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_dynamo_compiling():
        return output.requires_grad_(True)
    return output if output.requires_grad or not torch.is_grad_enabled() else _Attach.apply(output, _LEAF)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None
