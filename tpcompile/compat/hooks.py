"""Hooks, version counters and other private state of tensors. A hook's handle removes it from its table."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules import module


def gradient_hooks(t: torch.Tensor) -> Mapping[int, Callable[..., Any]]:
    return t._backward_hooks or {}


def accumulation_hooks(t: torch.Tensor) -> Mapping[int, Callable[..., Any]]:
    return t._post_accumulate_grad_hooks or {}


def share_accumulation_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def swap_keeping_hooks(t: torch.Tensor, other: torch.Tensor) -> None:
    """After `swap_tensors` alone, `t` still lists its hooks, but autograd no longer calls them."""
    torch.utils.swap_tensors(t, other)
    if t._backward_hooks is not None:
        t._backward_hooks = t._backward_hooks
    if t._post_accumulate_grad_hooks is not None:
        t._post_accumulate_grad_hooks = t._post_accumulate_grad_hooks


def users_of_memory(t: torch.Tensor) -> int:
    """How many tensors share the storage of `t`. The Python storage object itself is not counted."""
    return torch._C._storage_Use_Count(t.untyped_storage()._cdata) - 1


def forward_hooks(owner: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    return owner._forward_hooks


@contextlib.contextmanager
def without_forward_hooks(model: torch.nn.Module) -> Iterator[None]:
    own = [table for x in model.modules() for table in (x._forward_pre_hooks, x._forward_hooks)]
    tables: list[Any] = [(table, dict(table)) for table in (*own, *global_forward_hooks()) if table]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def global_forward_hooks() -> list[Mapping[int, Callable[..., Any]]]:
    return [module._global_forward_pre_hooks, module._global_forward_hooks]


def version_restorer(t: torch.Tensor) -> Callable[[], None]:
    """A write to a fake view of `t` bumps its version, and a later backward would then refuse it."""

    def version() -> int:
        with torch._C.DisableTorchFunction():
            return 0 if t.is_inference() else t._version

    def restore() -> None:
        if version() != before:
            torch._C._autograd._unsafe_set_version_counter((t,), (before,))

    before = version()
    return restore


def remove_state_dict_hook(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """For a hook that was unpickled, and so has no handle."""
    tables = module._state_dict_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    for table in tables:
        for key in [key for key, hook in table.items() if getattr(hook, "hook", hook) is function]:
            del table[key]
