"""Inductor's backward writes over the saved tensors that nothing else refers to, which it calls donated."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.utils import clone_preserve_strides, get_donated_idxs

Boxed = Callable[[list[Any]], Any]


def donated_positions() -> list[int]:
    """Among the inputs of the backward graph that is being compiled."""
    return list(get_donated_idxs() or ())


def allow_retain_graph() -> None:
    """Backward is compiled before `retain_graph` is known, and AOTAutograd refuses it after any donation."""
    if donated := get_donated_idxs():
        donated.clear()  # in place, since AOTAutograd holds the list twice


def with_copies_if_retained(backward: Boxed, donated: list[int]) -> Boxed:
    def run(arguments: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for position in donated:
                arguments[position] = clone_preserve_strides(arguments[position])
        return backward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
