"""Every change that tpcompile makes to torch's own functions and tables.

Each is a context manager that lasts for one compile or trace. A function that is replaced stays the
original for all other threads.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import LoggingLoggerVariable
from torch._functorch import aot_autograd
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed import distributed_c10d as c10d
from torch.fx.experimental import proxy_tensor

Scope = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def _replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `owner.name(...)` calls `replacement(original, ...)`."""
    with compile_lock:  # two threads could otherwise restore each other's replacements
        original, thread = getattr(owner, name), threading.get_ident()

        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == thread and getattr(owner, name) is not original
            return replacement(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

        with mock.patch.object(owner, name, either):
            yield


@contextlib.contextmanager
def without_autograd_cache() -> Iterator[None]:
    """A hit would skip our passes. The setting would not do: TORCHINDUCTOR_AUTOGRAD_CACHE=1 overrides it."""
    with (
        _replacing(aot_autograd, "should_use_local_autograd_cache", lambda _: False),
        _replacing(aot_autograd, "should_use_remote_autograd_cache", lambda _: False),
    ):
        yield


def tracing_dynamic_dtensors() -> Scope:
    """Keeps the tracer's first node for each dynamic size.

    It would take the latest. DTensor computes a size from an untraced copy of itself, whose node would then
    be defined by itself, and training at a second length would end in a `RecursionError`.
    """

    def keeping_the_first(register: Callable[..., None], value: Any, tracer: Any, proxy: Any) -> None:
        first = tracer.sympy_expr_tracker.get(value.node.expr) if isinstance(value, torch.SymInt) else None
        register(value, tracer, proxy)
        if first is not None:
            tracer.sympy_expr_tracker[value.node.expr] = first

    return _replacing(proxy_tensor, "set_proxy_slot", keeping_the_first)


def logging_while_tracing(method: str) -> Scope:
    """Has Dynamo call this method of a logger where it meets it, if the arguments are constants."""

    def logging(call: Callable[..., Any], logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != method or kwargs or not all(x.is_python_constant() for x in args):
            return call(logger, tx, name, args, kwargs)
        getattr(logger.value, name)(*(x.as_python_constant() for x in args))
        return ConstantVariable.create(None)

    return _replacing(LoggingLoggerVariable, "call_method", logging)


def listing_fake_tensors(tolist: Callable[[torch.Tensor], Any]) -> Scope:
    """A fake tensor's own `tolist` traces an op for each element, and no mode sees the call."""
    return _replacing(FakeTensor, "tolist", lambda _, x: tolist(x))


def partitioning_every_op(reason: str) -> Scope:
    """Has Inductor leave all ops out of its CUDA graphs."""
    from torch._inductor.scheduler import Scheduler

    return _replacing(Scheduler, "should_partition", lambda *args, **kwargs: reason)


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Models skip their checks on tensor values when `torch.compiler.is_compiling()`.

    Other threads see the flag too, as they do during any compile.
    """
    session = getattr(torch.compiler, "_compile_session_context", None)  # torch 2.11 has only the flag
    with (
        compile_lock,
        session() if session else mock.patch.object(torch.compiler, "_is_compiling_flag", True),
    ):
        yield


@contextlib.contextmanager
def listing_groups(groups: Mapping[dist.ProcessGroup, tuple[str, Sequence[int]]]) -> Iterator[None]:
    """Enters placeholder groups, with their names and ranks, in the tables behind `dist.get_backend`."""
    world = c10d._world
    tables: list[Any] = [world.pg_backend_config, world.pg_group_ranks, world.pg_names, world.pg_map]
    try:
        for group, (name, ranks) in groups.items():
            default = c10d._get_default_group()
            indices = {rank: i for i, rank in enumerate(ranks)}
            entries = (world.pg_backend_config[default], indices, name, world.pg_map[default])
            for table, entry in zip(tables, entries, strict=True):
                table[group] = entry
        yield
    finally:
        for table in reversed(tables):
            for group in groups:
                table.pop(group, None)
