"""The hooks and methods that a parallelized `PreTrainedModel` needs."""

import functools
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn

from tpcompile.errors import ShardingError
from tpcompile.model.distribute import distribute, stored_shardings, uses_fsdp
from tpcompile.model.integration import Integration, Recipe
from tpcompile.model.parameter.full_tensor import widest_mesh

from . import rules, styles  # noqa: F401  # importing registers them
from .checkpoints import recipes_for, saving_full_tensors
from .generation import generation_methods
from .kv_cache import may_use_a_cache, with_split_cache


class Transformers(Integration):
    wraps_forward = staticmethod(may_use_a_cache)
    wrap_forward = staticmethod(with_split_cache)

    def members(self, base: Any, is_root: bool) -> dict[str, Any]:
        members = {}
        if hasattr(base, "resize_token_embeddings"):
            members["resize_token_embeddings"] = _sharding_the_new_head(base.resize_token_embeddings)
        if issubclass(base, _pretrained()):
            members["save_pretrained"] = saving_full_tensors(base.save_pretrained)
            members |= generation_methods(base)
        return members

    def stores_inputs_first(self, layer: nn.Module) -> bool:
        return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))

    def recipes(self, model: nn.Module, keys: Iterable[str], names: Collection[str]) -> list[Recipe] | None:
        return recipes_for(model, keys, names) if isinstance(model, _pretrained()) else None

    def initializer(self, module: Any) -> Callable[[nn.Module], object] | None:
        return module._init_weights if isinstance(module, _pretrained()) else None


def own_plan(model: nn.Module) -> Any:
    return getattr(model, "tp_plan", None) or {}


def _pretrained() -> Any:
    """`PreTrainedModel`, or no class at all while nothing has imported it."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def _sharding_the_new_head(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Transformers resizes the embedding in place, and makes a new head with plain parameters."""

    @functools.wraps(inner)
    def resize_token_embeddings(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if uses_fsdp(self):
            raise ShardingError("FSDP2 has fixed the embeddings' shapes. Resize them before fully_shard.")
        mesh, stored = widest_mesh(self.parameters()), stored_shardings(self)
        by_name = {name: stored.get(p, ()) for name, p in self.named_parameters(remove_duplicate=False)}
        embeddings = inner(self, *args, **kwargs)
        if mesh is not None:
            distribute(self, mesh, {p: by_name.get(name, ()) for name, p in self.named_parameters()})
        return embeddings

    return resize_token_embeddings
