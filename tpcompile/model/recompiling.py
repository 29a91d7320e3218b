"""Compiles a layer that a compiled model would run as Python, and so with gathered weights.

That happens in two ways. A function with a graph break may specialise on a value, such as the number of an
image's windows. At its recompile limit Dynamo gives it up, with all that it calls. And a library may call
layers outside the model's forward, as `generate()` calls a vision tower.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from tpcompile.compat import own_parameters, skip_code
from tpcompile.compat.tracing import compiler_in_force, has_given_up

Run: TypeAlias = Callable[..., Any]


class _Compiling(NamedTuple):
    compile: Callable[[Run], Run]
    is_outside: bool = False  # no layer's forward is running
    layer: nn.Module | None = None  # the one that is being called again, to be compiled


_compiling = contextvars.ContextVar[_Compiling | None]("compiling", default=None)


@contextlib.contextmanager
def compiling_layers(compile: Callable[[Run], Run]) -> Iterator[None]:
    """A parallelized layer that is called directly gets `compile(forward)`."""
    token = _compiling.set(_Compiling(compile, is_outside=True))
    try:
        yield
    finally:
        _compiling.reset(token)


def run_layer(forward: Run, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Called from Python, and not in a trace. `torch.compiler.disable` still leaves a layer uncompiled."""
    state = _compiling.get()
    if compile := compiler_in_force():
        state = _Compiling(compile)
    elif state and state.layer is not layer and (state.is_outside or has_given_up()):
        shapes = tuple(tuple(p.shape) for p in own_parameters(layer).values() if p is not None)
        kind: Any = type(layer)
        forward, state = state.compile(_entry(kind, shapes)), _Compiling(state.compile, layer=layer)
    token = _compiling.set(state)
    try:
        return forward(layer, *args, **kwargs)
    finally:
        _compiling.reset(token)


skip_code(run_layer.__code__)


@functools.cache
def _entry(kind: Any, shapes: tuple[tuple[int, ...], ...]) -> Run:
    """The recompile limit belongs to a code object, and all `Linear` layers together would soon reach it."""

    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return kind.forward(layer, *args, **kwargs)

    name = "_".join([kind.__name__, *(str(size) for shape in shapes for size in shape), "forward"])
    forward.__code__ = forward.__code__.replace(co_name=name, co_qualname=name)
    return forward
