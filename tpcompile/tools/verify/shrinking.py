"""Makes a large model small enough to run whole. Equal layers compile alike, so a few stand for all."""

import re
from typing import Any

from torch import nn

_COUNTS_LAYERS = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth")


def with_fewer_layers(config: Any, layers: int) -> dict[str, Any]:
    """The changes to a Hugging Face config, and to those inside it."""
    changes: dict[str, Any] = {}
    depths = {n for key, n in vars(config).items() if _COUNTS_LAYERS.fullmatch(key) and type(n) is int}
    for key, value in vars(config).items():
        if _COUNTS_LAYERS.fullmatch(key) and type(value) is int and value > layers:
            changes[key] = layers
        elif isinstance(value, list) and "layer" in key and len(value) in depths:  # one entry for each
            changes[key] = value[:layers]
        elif key in config.sub_configs and value and (inner := with_fewer_layers(value, layers)):
            changes[key] = inner
    return changes


def drop_layers(module: nn.Module, layers: int) -> None:
    """Shortens each outermost list of modules of one class."""
    kinds = {type(child) for child in module.children()}
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(kinds) == 1:
        del module[layers:]
    else:
        for child in module.children():
            drop_layers(child, layers)
