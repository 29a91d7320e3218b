"""How the commands shorten, shard and call a loaded model, so that all of them look at the same program."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpcompile.api.marks import shard
from tpcompile.api.parallelize import parallelize
from tpcompile.compat import tree_leaves, tree_map_only
from tpcompile.compat.ops import own_modules

from ..scenario import Scenario
from .loader import Inputs, LoadedModel

Layers = nn.ModuleList | nn.Sequential


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def shard_model(loaded: LoadedModel, mesh: DeviceMesh, scenario: Scenario) -> None:
    """A plan is followed as it stands. Without one, it is inferred."""
    model, (args, kwargs), plan = loaded
    examples = (kwargs or args) if plan is None else None
    roles: dict[str, Any] = {**scenario.roles.keywords(), "sequence_parallel": scenario.sequence_parallel}
    parallelize(model, mesh, plan, example_inputs=examples, **roles)


def split_batch(inputs: Inputs, mesh: DeviceMesh, scenario: Scenario) -> Inputs:
    """The first tensor's first dimension is the batch. Every tensor with that many rows is split by row."""
    batch = next((x.shape[:1] for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.ndim), None)

    def split(x: torch.Tensor) -> torch.Tensor:
        if not scenario.input_axes or isinstance(x, DTensor) or x.shape[:1] != batch:
            return x
        return shard(x, mesh, (scenario.input_axes, *[None] * (x.ndim - 1)))

    return tree_map_only(torch.Tensor, split, inputs)


def loss_of(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The model is called `self`, so that Dynamo names its modules as `named_modules()` does."""
    return loss_in(self(*args, **kwargs))


def loss_in(output: Any) -> torch.Tensor | None:
    if isinstance(output, Mapping):
        return output.get("loss")
    parts = output if isinstance(output, tuple | list) else [getattr(output, "loss", output)]
    return next((x for x in parts if isinstance(x, torch.Tensor) and x.ndim == 0), None)


def layer_lists(
    module: nn.Module, accepts: Callable[[Layers], bool], name: str = ""
) -> Iterator[tuple[str, Layers]]:
    """The outermost lists of modules that `accepts` takes, with their names."""
    if isinstance(module, Layers) and accepts(module):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from layer_lists(child, accepts, f"{name}.{key}".lstrip("."))


def truncate(layers: nn.Module, count: int) -> dict[str, nn.Module]:
    """Keeps the first `count` layers, and returns the others by name. Equal layers compile alike."""
    children = own_modules(layers)
    return {key: children.pop(key) for key in list(children)[count:]}
