"""How the code in `model/` learns the conventions of other libraries, without importing them."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

import torch
from torch import nn

Tensors: TypeAlias = dict[str, torch.Tensor]
# Makes a few of the model's tensors, by name, given a function that reads a tensor from the checkpoint.
Recipe: TypeAlias = Callable[[Callable[[str], torch.Tensor]], Tensors]


class Integration:
    """Override the hooks that a library needs. They are called for every model, also other libraries'."""

    def inner_model(self, model: nn.Module) -> nn.Module:
        """The model inside the library's wrapper. Users may call either. Checkpoints are the inner one's."""
        return model

    def members(self, base: Any, is_root: bool) -> dict[str, Any]:
        """Methods and properties for the subclass that replaces the module class `base`."""
        return {}

    def prepare(self, module: nn.Module) -> None:
        """Adjusts what the library has put on `module` so far. Every call of `parallelize` calls it."""

    def wraps_forward(self, module: nn.Module) -> bool:
        """Whether `module`, whose weights are sharded by now, needs `wrap_forward`."""
        return False

    def wrap_forward(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Dynamo traces the wrapper, and equal modules share it."""
        return forward

    def stores_inputs_first(self, layer: nn.Module) -> bool:
        """Whether the layer's weight is [inputs, outputs], the transpose of an `nn.Linear`'s."""
        return False

    def checkpoint_name(self, name: str) -> str:
        """The name of a tensor without what the library's wrappers have added to it."""
        return name

    def is_optional(self, name: str) -> bool:
        """Whether a checkpoint may lack this tensor."""
        return False

    def recipes(self, model: nn.Module, keys: Iterable[str], names: Collection[str]) -> list[Recipe] | None:
        """How a checkpoint's `keys` become the model's `names`. None loads each key under its own name."""
        return None

    def initializer(self, module: nn.Module) -> Callable[[nn.Module], object] | None:
        """What initialises each layer of `module`, in place of the layer's `reset_parameters`."""
        return None

    def after_initializing(self, model: nn.Module, tensors: set[torch.Tensor]) -> None:
        """Called once `tensors` have their first values, and before the user's `init`."""


# By name, which pickled models store. `api/parallelize.py` fills it.
INTEGRATIONS: dict[str, Integration] = {}


def renamed(key: str, name: str, read: Callable[[str], torch.Tensor]) -> Tensors:
    """With `key` and `name` bound, the recipe for a tensor that needs no conversion."""
    return {name: read(key)}


def inner_model(model: nn.Module) -> nn.Module:
    for integration in INTEGRATIONS.values():
        model = integration.inner_model(model)
    return model
