"""The methods that a parallelized module needs, so that code for one device loads, saves and resets it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpcompile.compat import own_buffers, own_parameters
from tpcompile.integrations.peft import has_whole_features
from tpcompile.integrations.transformers.generation import add_generation
from tpcompile.integrations.transformers.saving import save_pretrained
from tpcompile.integrations.transformers.weight_names import is_pretrained_class, is_pretrained_model
from tpcompile.model.parameter.full_tensor import laid_out_as, refuse_anothers_shard, widest_mesh
from tpcompile.runtime.boundary import meeting_outside_graphs
from tpcompile.runtime.mesh import axes_of

from .initialize import initialize
from .uninitialized import blank_buffer, is_blank, note_blanks


def add_methods(base: Any, members: dict[str, Any]) -> None:
    members["to_empty"] = _keeping_buffers(base.to_empty)
    if issubclass(base, nn.Linear | nn.Embedding):
        members["_hf_tp_plan"] = property(has_whole_features)
    if is_pretrained_class(base):
        members["save_pretrained"] = _gathering(base.save_pretrained)
        add_generation(base, members)


def refuse_others_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before the root's `load_state_dict`, so that nothing is loaded from another rank's file."""
    for name, value in state.items():
        if type(value) is DTensor and name.startswith(prefix):
            refuse_anothers_shard(value, name)


def lay_out_loaded_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, which works on its own copy of the dict."""
    for name, parameter in own_parameters(module).items():
        value = state.get(prefix + name)
        if (
            isinstance(value, torch.Tensor)
            and isinstance(parameter, DTensor)
            and value.shape == parameter.shape
        ):
            state[prefix + name] = laid_out_as(value, parameter)


def _keeping_buffers(inner: Callable[..., Any]) -> Callable[..., Any]:
    """No checkpoint brings back a buffer that is not persistent, such as RoPE's frequencies."""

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
                table[name] = blank_buffer(old, device) if is_blank(old) else old.to(device)
        if any(map(is_pretrained_model, self.modules())):
            initialize(self, {table[name] for table, name, old in places if is_blank(old)})
        note_blanks(self)
        return self

    return to_empty


def _gathering(inner: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(inner)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        from transformers import PreTrainedModel

        bound = inspect.signature(PreTrainedModel.save_pretrained).bind(self, *args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        del arguments["self"]
        given = arguments["state_dict"]
        if mesh := widest_mesh(self.parameters() if given is None else given.values()):
            with meeting_outside_graphs(axes_of(mesh), "save_pretrained", is_save=True):
                pass
        save_pretrained(inner, self, arguments.pop("kwargs") | arguments)

    return method
