"""What is needed to compile a model that was sharded without `parallelize`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental import proxy_tensor


def group_names_of(mesh: DeviceMesh) -> list[str]:
    """Of the process group along each axis. A rank outside the mesh has none."""
    return list(getattr(mesh, "_dim_group_names", ()))


def trace_as_contents_of(wrapper: AsyncCollectiveTensor) -> torch.Tensor:
    """A plain example input, with the dynamic sizes that Dynamo gave the wrapper. Nothing is waited for."""
    plain = wrapper.elem.detach().requires_grad_(wrapper.requires_grad)
    if (context := TracingContext.try_get()) and wrapper in context.tensor_to_context:
        context.tensor_to_context[plain] = context.tensor_to_context[wrapper].inner_contexts["elem"]
    return plain


def guard_condition(holds: Callable[[], bool], description: str) -> None:
    """Has Dynamo compile the present frame again once `holds` turns false."""

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], guard.user_stack)

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(add))


def leave_gradient_wrapping_uncompiled() -> None:
    """Where `backward()` is called inside a compiled function, Dynamo would go on to compile the code that
    makes a DTensor of each gradient, and fail at the second shape.
    """
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    set_code_exec_strategy(DTensor.__tensor_unflatten__.__code__, skip)


@contextlib.contextmanager
def tracing_dynamic_dtensors() -> Iterator[None]:
    """Keeps the tracer's first node for each dynamic size.

    It would take the latest. DTensor computes a size from an untraced copy of itself, whose node would then
    be defined by itself, and training at a second length would end in a `RecursionError`.
    """
    register: Any = proxy_tensor.set_proxy_slot

    def keeping_the_first(value: Any, tracer: Any, proxy: Any) -> None:
        first = tracer.sympy_expr_tracker.get(value.node.expr) if isinstance(value, torch.SymInt) else None
        register(value, tracer, proxy)
        if first is not None:
            tracer.sympy_expr_tracker[value.node.expr] = first

    vars(proxy_tensor)["set_proxy_slot"] = keeping_the_first
    try:
        yield
    finally:
        vars(proxy_tensor)["set_proxy_slot"] = register
