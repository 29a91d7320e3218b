"""What is needed to compile a model that was sharded without `parallelize`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh

from .checks import compiled_backward_behind, next_autograd_number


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


def with_uncompiled_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of the graph's backward.

    Where `backward()` is called inside a compiled function, Dynamo would go on to compile the code that
    makes a DTensor of each gradient, and fail at the second shape.
    """
    current: Callable[..., Any]

    def first(*args: Any) -> Any:
        nonlocal current
        first_number = next_autograd_number()
        results = run(*args)
        if node := compiled_backward_behind([*results, *args], first_number):
            function = node._forward_cls  # AOTAutograd makes one such class for each graph
            function.backward = staticmethod(torch.compiler.disable(function.backward))
        current = run
        return results

    current = first
    return lambda *args: current(*args)
