"""Optimizer state that arrives as full tensors, from a one-device file or from before `parallelize`."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from tpcompile.compat.dtensors import never_compile

from .base import GlobalTensor
from .full_tensor import laid_out_as

_has_met_a_plain_tensor = False  # some op on a sharded tensor has, since the last step of any optimizer


def split_state(optimizer: torch.optim.Optimizer) -> None:
    """Shards each plain tensor that has its parameter's shape as the parameter is sharded."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, GlobalTensor) and parameter.ndim:
            for key, value in state.items():
                is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
                if is_plain and value.shape == parameter.shape:
                    state[key] = laid_out_as(value.to(parameter.device), parameter)


def split_state_after_this_step() -> None:
    """`Optimizer.load_state_dict` runs no op on the parameters, so full state first shows during a step."""
    global _has_met_a_plain_tensor
    _has_met_a_plain_tensor = True
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        global _has_met_a_plain_tensor
        if not torch.compiler.is_compiling() and _has_met_a_plain_tensor:
            _has_met_a_plain_tensor = False
            split_state(optimizer)

    never_compile(after_step)
    register_optimizer_step_post_hook(after_step)
