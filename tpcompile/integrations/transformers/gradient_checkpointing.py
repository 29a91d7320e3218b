"""Makes each layer that Hugging Face checkpoints a checkpoint region of the graph.

Transformers stores a flag and a function on its modules. Properties take their place, and keep the values
where they were, so checkpointing may be enabled before or after `parallelize`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tpcompile.compat import skip_code
from tpcompile.compat.tracing import (
    allow_side_effects_if_in_checkpoint,
    compiling_as_here,
    log_while_tracing,
    with_side_effects,
)

from .attributes import intercepted

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"


def checkpointing_members(base: Any, is_model: bool) -> dict[str, Any]:
    if is_model or _is_layer(base):
        return intercepted(base, _FLAG, _preparing_trace) | intercepted(base, _FUNCTION, _keeping_compiled)
    return intercepted(base, _FLAG, _off_in_graphs) if _only_asks_for_gradients(base) else {}


def _is_layer(base: type) -> bool:
    layers = sys.modules.get("transformers.modeling_layers")
    return issubclass(base, getattr(layers, "GradientCheckpointingLayer", ()))


def _preparing_trace(module: nn.Module, is_on: bool) -> bool:
    """A layer reads the flag before it runs, so this is where Dynamo is told what to let through."""
    if torch.compiler.is_dynamo_compiling():
        allow_side_effects_if_in_checkpoint()  # the user's checkpoint: attention sets a context variable
        if is_on:
            log_while_tracing("warning_once")  # it will warn that it drops the cache
    return is_on


def _keeping_compiled(module: nn.Module, checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_checkpoint, checkpoint)


def _checkpoint(checkpoint: Callable[..., Any], layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It runs as Python in eager mode, and where the layer has a graph break."""
    if torch.compiler.is_dynamo_compiling():
        return checkpoint(with_side_effects(layer), *args, **kwargs)
    return checkpoint(compiling_as_here(layer), *args, **kwargs)


def _only_asks_for_gradients(base: Any) -> bool:
    """Whether a part of a layer reads the flag to set a constant's `requires_grad`, which breaks a graph."""
    code = getattr(inspect.unwrap(base.forward), "__code__", None)
    names = set(code.co_names if code and base.__module__.startswith("transformers.") else ())
    return {_FLAG, "requires_grad"} <= names and _FUNCTION not in names


def _off_in_graphs(module: nn.Module, is_on: bool) -> bool:
    return is_on and not torch.compiler.is_dynamo_compiling()


for _function in (_preparing_trace, _keeping_compiled, _checkpoint, _off_in_graphs):
    skip_code(_function.__code__)
