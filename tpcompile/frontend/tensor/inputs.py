"""Arguments of a graph that were computed from sharded weights, such as `weight[:4]`."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ...errors import ShardingError
from ...torch_internals import write_count
from ...torch_internals.dtensors import spec_of
from ..dynamo_graph import example_of
from .base import GlobalTensor, shard_for_ops, wrap
from .views import GlobalView, renewed

Run = Callable[..., Any]


def as_traced(module: fx.GraphModule, inputs: list[Any]) -> Callable[[Run], Run]:
    """AOTAutograd insists on the class that it traced with, which is another for a view or a non-leaf."""
    kinds = {}
    for i, (x, node) in enumerate(zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True)):
        if isinstance(x, GlobalTensor) and type(x) is not type(example_of(node)):
            if type(x) is GlobalView and write_count(example_of(node)):
                raise ShardingError(
                    "Compiled code writes to a view of a split tensor, and the write would not reach its "
                    "shards. Write outside the compiled code, or pass a clone."
                )
            kinds[i] = type(example_of(node))

    def converted(args: tuple[Any, ...]) -> list[Any]:
        return [
            wrap(shard_for_ops(renewed(x)), spec_of(x), kinds[i]) if i in kinds else x
            for i, x in enumerate(args)
        ]

    return lambda run: (lambda *args: run(*converted(args))) if kinds else run
