"""Runs a model's own initialisation on the tensors that have no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tpcompile.integrations.peft import reset_adapters
from tpcompile.integrations.transformers.weight_names import is_pretrained_model

from .init_writes import Sparing
from .uninitialized import named_tensors


def initialize(
    model: nn.Module, wanted: set[torch.Tensor], init: Callable[[Any], object] | None = None
) -> None:
    """Every other tensor keeps its values."""
    with torch.no_grad(), Sparing(t for _, t in named_tensors(model) if t not in wanted):
        _visit(model, None, set(wanted))
        reset_adapters(model, wanted)
        if init is not None:
            init(model)


def _visit(module: nn.Module, pretrained: Any, waiting: set[torch.Tensor]) -> bool:
    """Children first, as when the model is built. A tied weight is left to its first owner."""
    pretrained = module if is_pretrained_model(module) else pretrained
    below = [_visit(child, pretrained, waiting) for child in module.children()]
    own = waiting & {*module.parameters(recurse=False), *module.buffers(recurse=False)}
    if not own and not any(below):
        return False
    waiting -= own
    if pretrained is not None:
        pretrained._init_weights(module)
    elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
    return True
