"""Sharded tensors that leave a compiled graph."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.distributed.tensor import DTensor

from ...torch_internals.checks import source_of
from ..dynamo_graph import example_of, outputs_of
from .base import GlobalTensor, as_global


def settling_outputs(module: fx.GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` is compiled from Dynamo's graph `module`."""
    values = dict(enumerate(map(example_of, outputs_of(module))))
    trained = [i for i, x in values.items() if isinstance(x, GlobalTensor) and x.grad_fn is not None]
    # Dynamo sees a gradient as autograd left it, a plain DTensor, whose norm would stay a partial one.
    reads_gradients = any(source_of(x).endswith(".grad") for x in module.graph.find_nodes(op="placeholder"))
    partial = [i for i, x in values.items() if reads_gradients and _is_partial(x)]
    if not trained and not partial:
        return run

    def settling(*args: Any) -> list[Any]:
        outputs = list(run(*args))
        for i in trained:  # a hook gives the gradient the output's class, as AOTAutograd expects
            outputs[i].register_hook(lambda gradient: gradient)
        for i in partial:
            outputs[i] = as_global(outputs[i])
        return outputs

    return settling


def _is_partial(x: Any) -> bool:
    return isinstance(x, DTensor) and any(placement.is_partial() for placement in x.placements)
