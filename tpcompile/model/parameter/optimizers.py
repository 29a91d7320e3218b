"""Optimizer state that does not lie as its parameter does: from a file, or from before `parallelize`."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tpcompile.compat.dtensors import never_compile

from .base import GlobalTensor
from .full_tensor import laid_out_as

_has_met_another_layout = False  # some op on a sharded tensor has, since the last step of any optimizer


def split_state(optimizer: torch.optim.Optimizer) -> None:
    """Shards each tensor that has its parameter's shape as the parameter is sharded."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, GlobalTensor) and parameter.ndim:
            for key, value in state.items():
                fits = isinstance(value, torch.Tensor) and value.shape == parameter.shape
                if fits and getattr(value, "placements", None) != parameter.placements:
                    state[key] = laid_out_as(value.to(parameter.device), parameter)


def split_state_after_this_step() -> None:
    """`Optimizer.load_state_dict` runs no op on the parameters, so full state first shows during a step."""
    global _has_met_another_layout
    _has_met_another_layout = True
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        global _has_met_another_layout
        if not torch.compiler.is_compiling() and _has_met_another_layout:
            _has_met_another_layout = False
            split_state(optimizer)

    never_compile(after_step)
    register_optimizer_step_post_hook(after_step)
