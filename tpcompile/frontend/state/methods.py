"""The methods that a parallelized module needs, so that code for one device loads, saves and resets it."""

import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...torch_internals import own_buffers, own_parameters
from ...torch_internals.checkpoints import shard_shape_in_checkpoints
from ..generation import add_generation
from .adapters import has_whole_features
from .blanks import blank_buffer, is_blank, listed, note_blanks
from .hugging_face import is_pretrained_class, is_pretrained_model
from .initialize import initialize
from .saving import save_pretrained
from .wholes import local_part, own_part, split_like
from .writes import WholeWrites

_INITIALISERS = ("apply", "reset_parameters", "init_weights", "initialize_weights")
_is_initialising = contextvars.ContextVar("is_initialising", default=False)


def add_methods(base: Any, members: dict[str, Any]) -> None:
    members |= {name: _writing_wholes(getattr(base, name)) for name in _INITIALISERS if hasattr(base, name)}
    members["to_empty"] = _keeping_buffers(base.to_empty)
    if issubclass(base, nn.Linear | nn.Embedding):
        members["_hf_tp_plan"] = property(has_whole_features)
    if is_pretrained_class(base):
        members["save_pretrained"] = _gathering(base.save_pretrained)
        add_generation(base, members)


def split_whole_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, which works on its own copy of the dict."""
    for name, parameter in own_parameters(module).items():
        whole: Any = state.get(prefix + name)
        is_plain = isinstance(whole, torch.Tensor) and not isinstance(whole, DTensor)
        if is_plain and isinstance(parameter, DTensor) and whole.shape == parameter.shape:
            state[prefix + name] = split_like(own_part(whole, parameter), parameter)


def warn_of_misplaced_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook after `state_dict`. Checkpoints cut by FSDP2's axis first, and FSDP2 cuts by it last."""
    split_twice = (
        (name, t) for name, t in state.items() if isinstance(t, DTensor) and t.device_mesh.ndim > 1
    )
    if names := [name for name, t in split_twice if shard_shape_in_checkpoints(t) != local_part(t).shape]:
        warnings.warn(
            f"torch.distributed.checkpoint cannot restore {listed(names)}: two mesh axes split one dimension "
            "unevenly. Pad it to a multiple of the ranks, or have the plan split another.",
            stacklevel=1,
        )


def _writing_wholes(inner: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inner)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_initialising.get():
            return inner(self, *args, **kwargs)
        token = _is_initialising.set(True)
        try:
            with WholeWrites():
                return inner(self, *args, **kwargs)
        finally:
            _is_initialising.reset(token)

    return method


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
        save_pretrained(inner, self, arguments.pop("kwargs") | arguments)

    return method
