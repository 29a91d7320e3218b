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
from .gradient_checkpointing import checkpointing_members
from .input_gradients import replace_input_hooks, with_traceable_hooks
from .kv_cache import may_use_a_cache, with_split_cache
from .output_capture import capturing_members, wrap_capturing_hooks


class Transformers(Integration):
    wraps_forward = staticmethod(may_use_a_cache)
    wrap_forward = staticmethod(with_split_cache)

    def prepare(self, module: nn.Module) -> None:
        replace_input_hooks(module)
        wrap_capturing_hooks(module)

    def members(self, base: Any, is_root: bool) -> dict[str, Any]:
        members = checkpointing_members(base, issubclass(base, _pretrained()))
        if hasattr(base, "resize_token_embeddings"):
            members["resize_token_embeddings"] = _sharding_the_new_head(base.resize_token_embeddings)
        if issubclass(base, _pretrained()):
            members["save_pretrained"] = saving_full_tensors(base.save_pretrained)
            members["enable_input_require_grads"] = with_traceable_hooks(base.enable_input_require_grads)
            members |= generation_methods(base) | capturing_members(base)
        return members

    def stores_inputs_first(self, layer: nn.Module) -> bool:
        return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))

    def recipes(self, model: nn.Module, keys: Iterable[str], names: Collection[str]) -> list[Recipe] | None:
        return recipes_for(model, keys, names) if isinstance(model, _pretrained()) else None

    def initializer(self, module: Any) -> Callable[[nn.Module], object] | None:
        return module._init_weights if isinstance(module, _pretrained()) else None


def own_plan(model: nn.Module) -> Any:
    return getattr(model, "tp_plan", None) or {}


def own_expert_plan(model: nn.Module) -> Any:
    return getattr(model, "ep_plan", None) or {}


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
