"""PEFT's adapters. It wraps a layer, keeps it as `base_layer`, and puts the adapter's weights beside it."""

import functools
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.api.plan import matching
from tpcompile.api.style_layouts import split_dimension
from tpcompile.api.styles import parse_style
from tpcompile.errors import ShardingError
from tpcompile.model.distribute import distribute, stored_shardings, uses_fsdp
from tpcompile.model.integration import Integration, inner_model
from tpcompile.model.parameter.full_tensor import widest_mesh
from tpcompile.model.replacing import Shardings
from tpcompile.runtime.annotation import AxisShard

# The LoRA weights that share a dimension with their layer's weight: the style that shards that dimension of
# the layer, and which dimension of the LoRA weight it is.
_SHARED = {
    "lora_A": ("rowwise", 1),
    "lora_B": ("colwise", 0),
    "lora_embedding_A": ("rowwise", 1),
    "lora_embedding_B": ("colwise", 0),
    "lora_magnitude_vector": ("colwise", 0),
}
_WRAPPED = re.compile(r"\b(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod)\.")
_wrapper_of = weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]()  # the latest, by layer


class Peft(Integration):
    def inner_model(self, model: Any) -> Any:
        is_wrapped = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
        return model.get_base_model() if is_wrapped else model

    def members(self, base: Any, is_root: bool) -> dict[str, Any]:
        members = {}
        if issubclass(base, nn.Linear | nn.Embedding):
            _watch_for_wrappers()
            members["_hf_tp_plan"] = property(_style_for_peft)
        if is_root and not hasattr(base, "peft_config"):
            members["peft_config"] = property(_peft_config, _shard_new_adapters, _forget_adapters)
        return members

    def checkpoint_name(self, name: str) -> str:
        return _original_name(name)

    def is_optional(self, name: str) -> bool:
        return _is_adapter(name)

    def after_initializing(self, model: Any, tensors: set[torch.Tensor]) -> None:
        """A new LoRA must add nothing to its layer's output, which the model's own code does not know."""
        for _, wrapper in _wrappers(model):
            for adapter in getattr(wrapper, "lora_alpha", ()):
                if any(p in tensors for name, p in wrapper.named_parameters() if adapter in name.split(".")):
                    wrapper.reset_lora_parameters(adapter, model.peft_config[adapter].init_lora_weights)


def _original_name(name: str) -> str:
    """The name that a module or tensor had before an adapter or `torch.compile` wrapped its layer."""
    return _WRAPPED.sub("", name + ".")[:-1]


def _wrappers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, m) for name, m in model.named_modules() if "base_layer" in dict(m.named_children()))


def _is_adapter(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))


def plan_behind_adapters(model: nn.Module, plan: Any) -> Any:
    """A plan that was written for the bare model, with the names that its layers have now."""
    wrappers = dict(_wrappers(model))
    if not wrappers or not isinstance(plan, Mapping) or not all(isinstance(key, str) for key in plan):
        return plan
    prefix = next(name + "." * bool(name) for name, m in model.named_modules() if m is inner_model(model))
    found = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    names = [name for name, _ in found if name not in wrappers and not _is_adapter(name)]
    olds = {name: (_original_name(name), _original_name(name).removeprefix(prefix)) for name in names}
    renamed: dict[str, Any] = {}
    for key, entry in plan.items():
        now = [name for name in names if matching(key, olds[name])]
        renamed |= dict.fromkeys(now or [key], entry)
    return renamed


def adapter_shardings(model: nn.Module, shardings: Shardings) -> dict[Any, tuple[AxisShard, ...]]:
    """Each LoRA is sharded as its layer's weight is, and so shares the layer's collective."""
    found = {}
    for _, wrapper in _wrappers(model):
        layer = wrapper.base_layer
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        for name, parameter in wrapper.named_parameters():
            if weight is not None and (half := name.partition(".")[0]) in _SHARED:
                style, dim = _SHARED[half]
                shared = split_dimension(parse_style(style), layer, weight.ndim)
                fits = dim < parameter.ndim and parameter.shape[dim] == weight.shape[shared]
                found[parameter] = tuple(
                    shard._replace(dim=dim)
                    for shard in shardings.get(weight, ())
                    if fits and shard.dim == shared
                )
    return found


def _peft_config(model: nn.Module) -> Any:
    if "peft_config" not in model.__dict__:
        raise AttributeError("peft_config")
    return model.__dict__["peft_config"]


def _shard_new_adapters(model: nn.Module, config: Any) -> None:
    """PEFT sets `peft_config` once it has added its layers, whose random weights may differ by rank."""
    model.__dict__["peft_config"] = config
    mesh = widest_mesh(model.parameters())
    if mesh is None or all(isinstance(parameter, DTensor) for parameter in model.parameters()):
        return
    if uses_fsdp(model):
        raise ShardingError("FSDP would not train these adapters. Add them before fully_shard.")
    distribute(model, mesh, adapter_shardings(model, stored_shardings(model)))


def _forget_adapters(model: nn.Module) -> None:
    del model.__dict__["peft_config"]


@functools.cache
def _watch_for_wrappers() -> None:
    def note(wrapper: nn.Module, name: str, layer: nn.Module | None) -> None:
        if name == "base_layer" and layer is not None and not torch.compiler.is_compiling():
            _wrapper_of[layer] = weakref.ref(wrapper)

    nn.modules.module.register_module_module_registration_hook(note)


def _style_for_peft(layer: nn.Module) -> str | None:
    """The layer's `_hf_tp_plan`, which PEFT reads for two purposes.

    If there is none, it sizes an adapter for this rank's shard. If there is one, it adds its own collectives,
    and refuses most styles on an embedding. So a layer claims a style with full inputs and outputs, until its
    wrapper has noted the sizes.
    """
    if torch.compiler.is_compiling():
        return None
    is_sized = layer in _wrapper_of and "in_features" in getattr(_wrapper_of[layer](), "__dict__", ())
    return None if is_sized else "colwise_gather_output"
