"""A rank that cannot compile a graph tells its peers, which would otherwise wait for it."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx
from torch.distributed.tensor import DTensor

from tpcompile.compat.groups import group_names_of
from tpcompile.compat.guards import guard_condition
from tpcompile.errors import ShardingError
from tpcompile.model.consistency.tensors import ranks_of
from tpcompile.runtime.consistency.compare import announce_failure, in_order
from tpcompile.runtime.mesh import lacks_its_group

from ...ir.dynamo_graph import example_of
from .calls import annotated_axes


def groups_that_may_wait(module: fx.GraphModule) -> list[str]:
    """The groups whose ranks would check a call of this graph, as far as Dynamo's graph alone shows."""
    splitting, marked = annotated_axes(module)
    names = {axis.group.name for axis in splitting + marked if not lacks_its_group(axis)}
    for x in map(example_of, () if names else module.graph.nodes):
        if isinstance(x, DTensor):
            axes = zip(group_names_of(x.device_mesh), x.placements, strict=False)
            names |= {name for name, placement in axes if not placement.is_replicate()}
    return list(in_order((name, ranks_of(name)) for name in names))


def refusing(groups: list[str], message: str) -> Callable[..., NoReturn]:
    """Replaces a graph that holds a mistake of the user's."""

    def refuse(*args: Any) -> NoReturn:
        announce_failure(groups, "compile", error := ShardingError(message))
        raise error

    return refuse


def failing(groups: list[str], error: Exception) -> Callable[..., NoReturn]:
    """Replaces a graph for one call. The next compiles again, since a cause such as a full disk may pass."""
    errors = [error]
    guard_condition(lambda: bool(errors), "the failed compile has yet to be reported")

    def fail(*args: Any) -> NoReturn:
        announce_failure(groups, "compile", error := errors.pop())
        raise error

    return fail
