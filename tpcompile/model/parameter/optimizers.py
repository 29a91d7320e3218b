"""Optimizer state that arrives whole, from a one-device file or from before `parallelize`."""

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tpcompile.compat.dtensors import running_optimizer

from .base import GlobalTensor
from .full_tensor import laid_out_as

_watched: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def split_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Each plain tensor of its parameter's shape comes to lie as the parameter does."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, GlobalTensor) and parameter.ndim:
            for key, value in state.items():
                is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
                if is_plain and value.shape == parameter.shape:
                    state[key] = laid_out_as(value.to(parameter.device), parameter)


def split_state_after_this_step() -> None:
    """An optimizer's `load_state_dict` shows its parameters nothing, so whole state is met only in a step."""
    if (optimizer := running_optimizer()) is not None and optimizer not in _watched:
        _watched.add(optimizer)
        optimizer.register_step_post_hook(split_state)
