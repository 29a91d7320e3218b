"""Set-up steps that may fail on any rank, and then fail on all of them alike."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")
CHECK_SECONDS = 60.0  # the ranks have just synchronized, so a longer wait is a fault


class Unavailable(Exception):
    """Peer memory cannot be used, for this reason."""


def gathered(group: dist.ProcessGroup, value: Value) -> list[Value]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def together(group: dist.ProcessGroup, attempt: Callable[[], Value]) -> Value:
    """This rank's result of `attempt`. If any rank's attempt raises, all raise the same `Unavailable`."""
    result, problem = None, None
    try:
        result = attempt()
    except Exception as error:  # whatever it is, the other ranks must hear of it
        problem = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
    for rank, reason in zip(dist.get_process_group_ranks(group), gathered(group, problem), strict=True):
        if reason is not None:
            raise Unavailable(f"on rank {rank}, {reason}")
    return result  # type: ignore[return-value]


def require_equal(results: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
    """Takes each collective's name, its result over peer memory, and the process group's result."""
    for name, got, want in results:
        if not torch.equal(got, want):
            raise Unavailable(f"{name} over peer memory differed from the process group's in the self-check")
