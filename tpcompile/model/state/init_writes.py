"""Lets a model's own initialisation run without touching the tensors that have their values already."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tpcompile.compat import memory_of
from tpcompile.compat.dtensors import shard_of
from tpcompile.model.parameter.base import name_of
from tpcompile.model.parameter.gathering import targets_of
from tpcompile.model.parameter.views import GlobalView


class Sparing(TorchFunctionMode):
    """Skips writes to these tensors, and to their views."""

    def __init__(self, spared: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._spared = set(map(_memory, spared))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in targets_of(func, args, kwargs or {}):
            if not target.is_meta and _memory(target) in self._spared:
                return None if name_of(func) == "data=" else target
        return func(*args, **(kwargs or {}))


def _memory(t: torch.Tensor) -> Any:
    return memory_of(shard_of(t.window.base if isinstance(t, GlobalView) else t))
