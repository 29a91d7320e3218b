"""Keeps `output_hidden_states` and its like from breaking a graph. Transformers collects them with hooks."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tpcompile.compat import skip_code
from tpcompile.compat.dtensors import never_compile
from tpcompile.compat.guards import guard_condition
from tpcompile.compat.hooks import forward_hooks
from tpcompile.compat.tracing import change_and_trace_again

from .attributes import intercepted

_CAPTURING = "transformers.utils.output_capturing"


def capturing_members(base: type) -> dict[str, Any]:
    return intercepted(base, "_output_capturing_hooks_installed", _installing, False, _wrap_all)


def _installing(model: nn.Module, is_installed: bool) -> bool:
    """The first call that wants the hooks installs them under a lock, which Dynamo cannot trace."""
    if not is_installed and torch.compiler.is_dynamo_compiling():
        change_and_trace_again(model, _install)
    return is_installed


skip_code(_installing.__code__)


def _install(model: nn.Module) -> None:
    sys.modules[_CAPTURING].maybe_install_capturing_hooks(model)


def _wrap_all(model: nn.Module) -> None:
    model.apply(wrap_capturing_hooks)


def wrap_capturing_hooks(module: nn.Module) -> None:
    hooks = forward_hooks(module)
    for number, hook in list(hooks.items()):
        if inspect.isfunction(hook) and hook.__module__ == _CAPTURING:
            hooks[number] = _outside_blocks(hook)


def _outside_blocks(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the hook out of a layer that is compiled by itself, unless it collects something inside it.

    It reads a context variable, which torch 2.11 cannot trace, and a list that grows with each layer.
    """
    key, collector = inspect.getclosurevars(hook).nonlocals.get("key"), _collector()

    def run(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not collector.compiling and not _is_collected(key):
            return None
        return hook(*args)

    never_compile(run)
    return hook if key is None or not hasattr(collector, "compiling") else run


def _collector() -> Any:
    return getattr(sys.modules[_CAPTURING], "_active_collector", None)


@torch.compiler.assume_constant_result
def _is_collected(key: str) -> bool:
    collector = _collector()
    answer = key in (collector.get() or ())
    guard_condition(lambda: answer == (key in (collector.get() or ())), f"collecting {key} is {answer}")
    return answer
