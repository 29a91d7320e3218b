"""PEFT's adapters. It wraps a layer, keeps it as `base_layer`, and puts the adapter's weights beside it."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from tpcompile.api.plan import matching
from tpcompile.api.styles import parse_style, split_dimension
from tpcompile.runtime.annotation import AxisShard

# The halves of a LoRA that share a dimension with the layer's weight: the style that splits it, and theirs.
_SHARED = {
    "lora_A": ("rowwise", 1),
    "lora_B": ("colwise", 0),
    "lora_embedding_A": ("rowwise", 1),
    "lora_embedding_B": ("colwise", 0),
    "lora_magnitude_vector": ("colwise", 0),
}
_WRAPPED = re.compile(r"\b(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod)\.")


def without_peft(model: Any) -> Any:
    is_wrapped = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    return model.get_base_model() if is_wrapped else model


def original_name(name: str) -> str:
    """The name that a module or tensor had before an adapter or `torch.compile` wrapped its layer."""
    return _WRAPPED.sub("", name + ".")[:-1]


def _wrappers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, m) for name, m in model.named_modules() if "base_layer" in dict(m.named_children()))


def is_adapter(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))


def plan_behind_adapters(model: nn.Module, plan: Any) -> Any:
    """A plan that was written for the bare model, with the names that its layers have now."""
    wrappers = dict(_wrappers(model))
    if not wrappers or not isinstance(plan, Mapping) or not all(isinstance(key, str) for key in plan):
        return plan
    prefix = next(name + "." * bool(name) for name, m in model.named_modules() if m is without_peft(model))
    found = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    names = [name for name, _ in found if name not in wrappers and not is_adapter(name)]
    olds = {name: (original_name(name), original_name(name).removeprefix(prefix)) for name in names}
    renamed: dict[str, Any] = {}
    for key, entry in plan.items():
        now = [name for name in names if matching(key, olds[name])]
        renamed |= dict.fromkeys(now or [key], entry)
    return renamed


def adapter_cuts(
    model: nn.Module, cuts: Mapping[Any, tuple[AxisShard, ...]]
) -> dict[Any, tuple[AxisShard, ...]]:
    """Each LoRA is split as its layer's weight is, and so shares the layer's collective."""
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
                    cut._replace(dim=dim) for cut in cuts.get(weight, ()) if fits and cut.dim == shared
                )
    return found


def reset_adapters(model: Any, wanted: set[torch.Tensor]) -> None:
    """A new LoRA adds nothing to its layer, which the model's own initialisation does not know."""
    for _, wrapper in _wrappers(model):
        for adapter in getattr(wrapper, "lora_alpha", ()):
            if any(p in wanted for name, p in wrapper.named_parameters() if adapter in name.split(".")):
                wrapper.reset_lora_parameters(adapter, model.peft_config[adapter].init_lora_weights)


def has_whole_features(layer: nn.Module) -> str | None:
    """A layer's `_hf_tp_plan`. Without one PEFT sizes an adapter for a shard, and with one it adds hooks."""
    is_sizing = (
        not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name == "_get_in_out_features"
    )
    return "tpcompile" if is_sizing else None
