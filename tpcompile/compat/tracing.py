"""Lets Dynamo trace code that it would refuse. Nothing here outlasts the trace, or the call, that asks."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch._dynamo import exc
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._higher_order_ops.wrap import tag_activation_checkpoint

from .patches import logging_while_tracing

_LOGS = "_tpcompile_logs_while_tracing"


def with_side_effects(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the body of a traced checkpoint. Its Python side effects happen in forward, and not in backward."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return _disable_side_effect_safety_checks_for_current_subtracer(function, *args, **kwargs)

    return run


@torch.compiler.assume_constant_result
def allow_side_effects_if_in_checkpoint() -> bool:
    """If Dynamo is tracing a checkpoint's body, the rest of that body may have Python side effects."""
    tracer = InstructionTranslator.current_tx().output.current_tracer
    if tracer.source_target is tag_activation_checkpoint:
        tracer.unsafe_allow_externally_visible_side_effects = True
        tracer.traced_with_externally_visible_side_effects = True
    return True


def compiling_as_here(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the body of a checkpoint that is not traced, which turns Dynamo off in both of its runs."""
    compiler = get_eval_frame_callback()
    return function if compiler is None else _with_compiler(compiler, function)


def compiler_in_force() -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """If Dynamo would compile a function that is called here, what has it do so from anywhere."""
    compiler = get_eval_frame_callback()
    return functools.partial(_with_compiler, compiler) if compiler else None


def has_given_up() -> bool:
    """Whether Dynamo only runs what it has compiled before, as it does inside a function at its limit."""
    return get_eval_frame_callback() is False


def backend_arguments(module: nn.Module) -> dict[str, Any]:
    """The `mode` and `options` with which the module, or its forward, was compiled for this backend."""
    backend: Any = None
    with contextlib.suppress(TypeError, ValueError):  # another library has wrapped it
        backend = inspect.getclosurevars(module._compiled_call_impl or module.forward).nonlocals.get(
            "callback"
        )
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "kwargs", {}) if getattr(backend, "compiler_name", "") == "tpcompile" else {}


def _with_compiler(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        before = set_eval_frame(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(before)

    return run


for _function in (compiling_as_here, compiler_in_force, has_given_up, _with_compiler):
    skip_code(_function.__code__)


@torch.compiler.assume_constant_result
def log_while_tracing(method: str) -> bool:
    """For the rest of this trace, a call of this method of a logger is made at once, and breaks no graph."""
    output = InstructionTranslator.current_tx().output
    if not hasattr(output, _LOGS):
        setattr(output, _LOGS, True)
        stack = contextlib.ExitStack()
        output.add_cleanup_hook(stack.close)
        stack.enter_context(logging_while_tracing(method))
    return True


def change_and_trace_again(module: nn.Module, change: Callable[[nn.Module], object]) -> None:
    """Called in a trace, it changes the real module. The next trace must not call it again."""
    _change_and_trace_again(change)


@torch.compiler.assume_constant_result
def _change_and_trace_again(change: Callable[[nn.Module], object]) -> bool:
    root: Any = InstructionTranslator.current_tx()
    change(root.output.current_tx.symbolic_locals["module"].realize().value)  # 2.11 would not pass a module
    root.speculation_log.clear()  # the next trace takes another path
    raise exc.SpeculationRestartAnalysis
