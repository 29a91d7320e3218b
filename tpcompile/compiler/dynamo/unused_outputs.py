"""Lets backward leave out a graph's DTensor output, as it does the logits beside a loss.

Autograd passes plain zeros for a missing gradient, and AOTAutograd refuses those in a DTensor's place.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor, Replicate

from tpcompile.compat import memory_of
from tpcompile.compat.checks import with_uncompiled_backward
from tpcompile.model.parameter import GlobalTensor

from ..ir.dynamo_graph import example_of, outputs_of
from .compilation import Compilation, Run


class _FillGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.zeros = [_zeros_maker(x) if isinstance(x, DTensor) else lambda: None for x in outputs]
        return tuple(x.detach() for x in outputs)  # views could not be written to

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return tuple(fill() if x is None else x for x, fill in zip(gradients, ctx.zeros, strict=True))


def _zeros_maker(like: DTensor) -> Callable[[], DTensor]:
    """It does not keep `like` alive."""
    local, mesh, shape, stride = like.to_local(), like.device_mesh, like.shape, like.stride()
    placements = [Replicate() if p.is_partial() else p for p in like.placements]
    make = functools.partial(torch.zeros, local.shape, dtype=local.dtype, device=local.device)
    return lambda: DTensor.from_local(make(), mesh, placements, shape=shape, stride=stride)


def fill_gradients(compilation: Compilation, run: Run) -> Run:
    module = compilation.module
    run = _with_gradients_of_our_class(module, run)
    returned = outputs_of(module)
    values = [example_of(node) for node in (*returned, *module.graph.find_nodes(op="placeholder"))]
    memory = {i: memory_of(x) for i, x in enumerate(values) if _needs_gradient(x)}
    holders = Counter(memory.values())
    # A write to one alias must reach the gradient of the others, so those stay as they are.
    places = [i for i in memory if i < len(returned) and holders[memory[i]] == 1]
    if len(places) < 2 or not any(isinstance(values[i], DTensor) for i in places):
        return run

    def filling(*args: Any) -> list[Any]:
        outputs = list(run(*args))
        for i, output in zip(places, _FillGradients.apply(*(outputs[i] for i in places)), strict=True):
            outputs[i] = output
        return outputs

    return filling


def _with_gradients_of_our_class(module: fx.GraphModule, run: Run) -> Run:
    """AOTAutograd also refuses a plain DTensor as the gradient of a `GlobalTensor`."""
    values = enumerate(map(example_of, outputs_of(module)))
    places = [i for i, x in values if isinstance(x, GlobalTensor) and x.grad_fn is not None]

    def hooked(*args: Any) -> Any:
        outputs = run(*args)
        for i in places:
            outputs[i].register_hook(lambda gradient: gradient)  # our hooks are given our class
        return outputs

    return hooked if places else run


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad and x.layout == torch.strided


def keep_backward_uncompiled(compilation: Compilation, run: Run) -> Run:
    """Dynamo must not trace the code with which AOTAutograd wraps the gradients of DTensors."""
    has_dtensors = any(isinstance(x, DTensor) for x in compilation.inputs)
    return with_uncompiled_backward(run) if compilation.result.has_backward and has_dtensors else run
