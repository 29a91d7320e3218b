"""What `load_state_dict` and `to_empty` need on a parallelized module, to do what they do on one device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.compat import own_buffers, own_parameters
from tpcompile.model.parameter.full_tensor import laid_out_as, refuse_anothers_shard

from .initialize import initialize, library_initializer
from .uninitialized import is_uninitialized, note_uninitialized, uninitialized_buffer


def shard_loaded_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, which works on its own copy of the dict."""
    for name, value in state.items():  # the root sees all of them, before anything is loaded
        if type(value) is DTensor and name.startswith(prefix):
            refuse_anothers_shard(value, name)
    for name, parameter in own_parameters(module).items():
        value = state.get(prefix + name)
        if (
            isinstance(value, torch.Tensor)
            and isinstance(parameter, DTensor)
            and value.shape == parameter.shape
        ):
            state[prefix + name] = laid_out_as(value, parameter)


def keeping_buffers(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `to_empty`. No checkpoint would bring back a buffer that is not persistent, such as RoPE's."""

    @functools.wraps(inner)
    def to_empty(self: nn.Module, *, device: Any, recurse: bool = True) -> Any:
        saved = set(self.state_dict(keep_vars=True).values())
        tables = [own_buffers(module) for module in (self.modules() if recurse else [self])]
        places = [
            (t, name, old) for t in tables for name, old in t.items() if old is not None and old not in saved
        ]
        inner(self, device=device, recurse=recurse)
        for table, name, old in places:
            if not table[name].is_meta:
                table[name] = uninitialized_buffer(old, device) if is_uninitialized(old) else old.to(device)
        if any(map(library_initializer, self.modules())):
            initialize(self, {table[name] for table, name, old in places if is_uninitialized(old)})
        note_uninitialized(self)
        return self

    return to_empty
