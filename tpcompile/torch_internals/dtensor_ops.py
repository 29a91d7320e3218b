"""Ops that DTensor has no rule for, or a wrong one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

_UPDATES = (torch.ops.aten._fused_sgd_, torch.ops.aten._fused_adagrad_)


def handle_dtensors(op: Any, handler: Callable[..., Any]) -> None:
    """From now on, `handler(op, args, kwargs)` runs the op whenever it is given a DTensor."""
    DTensor._op_dispatcher._custom_op_handlers.setdefault(op, handler)


def run_fused_optimizers_on_shards() -> None:
    for packet in _UPDATES:
        for name in packet.overloads():
            handle_dtensors(getattr(packet, name), _update_shards)


def _update_shards(op: Any, args: Any, kwargs: Any) -> None:
    """An update is point-wise, and its lists hold each parameter, its gradient and its state."""
    for parameter, *others in zip(*(x for x in args if isinstance(x, list | tuple) and x), strict=True):
        if any(_placements(t) != _placements(parameter) for t in others if t.shape == parameter.shape):
            raise RuntimeError(f"{op} needs each gradient to have its parameter's placements.")
    args, kwargs = tree_map_only(DTensor, lambda t: t._local_tensor, (args, kwargs))
    op(*args, **kwargs)


def _placements(t: torch.Tensor) -> Any:
    return t.placements if isinstance(t, DTensor) and t.ndim else None
