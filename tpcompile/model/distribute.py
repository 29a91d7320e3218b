"""Changes a model as its plan says: parameters become DTensors, and modules learn to use them."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tpcompile.api.specs import cuts_from_placements
from tpcompile.compat import own_parameters
from tpcompile.errors import ShardingError
from tpcompile.integrations.peft import adapter_cuts, without_peft
from tpcompile.integrations.transformers.kv_cache import cache_class, split_weight_of
from tpcompile.integrations.transformers.weight_names import is_pretrained_model
from tpcompile.runtime.annotation import AxisShard
from tpcompile.runtime.mesh import MeshAxis, axes_of

from .activations import Activations
from .modules import Adaptation, adapt, adaptation_of
from .parameter.full_tensor import splitting_axes, widest_mesh
from .references import hand_over_to_holders
from .replacing import Cuts, replace_tensors
from .state.methods import add_methods, lay_out_loaded_tensors, refuse_others_shards
from .state.uninitialized import is_blank, named_tensors, note_blanks, refuse_blanks

_SEQUENCE_AXIS = "_tpcompile_sequence_axis"  # each model that was parallelized has this, if only as None


def distribute(
    model: nn.Module,
    mesh: DeviceMesh,
    cuts: Cuts,
    sequence_axis: str | None,
    activations: Mapping[nn.Module, Activations] = MappingProxyType({}),
) -> list[weakref.ref[nn.Parameter]]:
    """Parameters that are split already stay as they are. Returns the old ones, for `update_holders`."""
    earlier = [vars(module)[_SEQUENCE_AXIS] for module in model.modules() if _SEQUENCE_AXIS in vars(module)]
    sequence_axis = next(filter(None, earlier), sequence_axis)
    replaced = list(map(weakref.ref, replace_tensors(model, mesh, cuts)))
    roots = (model, without_peft(model))
    on_meta = any(is_blank(t) for _, t in named_tensors(model))
    for module in model.modules():
        if adaptation_of(module) is None:
            _adapt(module, _Extension(module in roots, on_meta and module in roots), sequence_axis)
        _add_layouts(module, activations.get(module))
    for root in roots:
        if adaptation := adaptation_of(root):
            entered = _splitting_axes(root)
            replicas = tuple(axis for axis in axes_of(mesh) if axis not in entered)
            adapt(root, adaptation._replace(entered=entered, replicas=replicas))
    vars(model)[_SEQUENCE_AXIS] = sequence_axis
    return replaced


def update_holders(replaced: list[weakref.ref[nn.Parameter]]) -> None:
    """An optimizer that was made earlier, or a module outside the model that shares a weight with it."""
    if any(old() is not None for old in replaced):
        for module in hand_over_to_holders():
            if adaptation_of(module) is None:
                _adapt(module, _Extension(False, False), None)


def _splitting_axes(model: nn.Module) -> tuple[MeshAxis, ...]:
    split = (p for p in model.parameters() if isinstance(p, DTensor))
    return tuple(dict.fromkeys(axis for p in split for axis in splitting_axes(p)))


def was_parallelized(model: nn.Module) -> bool:
    return any(adaptation_of(module) is not None for module in model.modules())


def stored_cuts(model: nn.Module) -> dict[Any, tuple[AxisShard, ...]]:
    split = (p for p in model.parameters() if isinstance(p, DTensor))
    return {p: cuts_from_placements(p.placements, axes_of(p.device_mesh), p.ndim) for p in split}


class _Extension(NamedTuple):
    """What an adapted class gets besides its parameters' properties."""

    is_root: bool
    on_meta: bool

    def __call__(self, base: Any, members: dict[str, Any]) -> None:
        add_methods(base, members)
        if hasattr(base, "resize_token_embeddings"):
            members["resize_token_embeddings"] = _placing_the_new_head(base.resize_token_embeddings)
        if self.is_root and not hasattr(base, "peft_config"):
            members["peft_config"] = property(_peft_config, _adopt_adapters, _forget_adapters)
        if self.on_meta and "forward" in members:
            refuse_blanks(base, members)


def _adapt(module: nn.Module, extension: _Extension, sequence_axis: str | None) -> None:
    names = tuple(name for name, parameter in own_parameters(module).items() if parameter is not None)
    has_weights = extension.is_root or next(module.parameters(), None) is not None
    takes_shards = has_weights and type(module).forward is not nn.Module.forward
    adaptation = Adaptation(names, sequence_axis if names else None, takes_shards, _may_use_a_cache(module))
    if adaptation != Adaptation() or extension.is_root or is_pretrained_model(module):
        adapt(module, adaptation._replace(extend=extension))  # type: ignore[arg-type]
    if extension.is_root:
        module.register_load_state_dict_pre_hook(refuse_others_shards)
    if names:
        module.register_load_state_dict_pre_hook(lay_out_loaded_tensors)
    if extension.on_meta:
        module.register_load_state_dict_post_hook(note_blanks)
        note_blanks(module)


def _add_layouts(module: nn.Module, activations: Activations | None) -> None:
    """Also notes split weights that a later call has given to an attention module."""
    old = adaptation_of(module) or Adaptation()
    new = old._replace(shards_caches=old.shards_caches or _may_use_a_cache(module))
    if activations:
        new = new._replace(activations=activations.after(old.activations))
    if new != old:
        adapt(module, new)


def _may_use_a_cache(module: nn.Module) -> bool:
    if cache_class() is None or split_weight_of(module) is None:
        return False
    return len(inspect.signature(module.forward).parameters) > 1


def _placing_the_new_head(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Transformers resizes the embedding in place, and makes a new head with plain parameters."""

    @functools.wraps(inner)
    def resize_token_embeddings(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, FSDPModule) for module in self.modules()):
            raise ShardingError("FSDP2 has fixed the embeddings' shapes. Resize them before fully_shard.")
        mesh, stored = widest_mesh(self.parameters()), stored_cuts(self)
        cuts = {name: stored.get(p, ()) for name, p in self.named_parameters(remove_duplicate=False)}
        embeddings = inner(self, *args, **kwargs)
        if mesh is not None:
            distribute(self, mesh, {p: cuts.get(name, ()) for name, p in self.named_parameters()}, None)
        return embeddings

    return resize_token_embeddings


def _peft_config(model: nn.Module) -> Any:
    if "peft_config" not in model.__dict__:
        raise AttributeError("peft_config")
    return model.__dict__["peft_config"]


def _adopt_adapters(model: nn.Module, config: Any) -> None:
    """PEFT sets `peft_config` once it has added its layers, whose random weights may differ by rank."""
    model.__dict__["peft_config"] = config
    mesh = widest_mesh(model.parameters())
    if mesh is None or all(isinstance(parameter, DTensor) for parameter in model.parameters()):
        return
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ShardingError("FSDP would not train these adapters. Add them before fully_shard.")
    distribute(model, mesh, adapter_cuts(model, stored_cuts(model)), None)


def _forget_adapters(model: nn.Module) -> None:
    del model.__dict__["peft_config"]
