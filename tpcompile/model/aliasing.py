"""Refuses a trained parameter whose memory another tensor shares, since sharding would separate them."""

import gc
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from tpcompile.compat import memory_of
from tpcompile.compat.hooks import users_of_memory
from tpcompile.errors import ShardingError

from .consistency.tensors import has_values


def refuse_shared_memory(model: nn.Module) -> None:
    names: dict[torch.Tensor, str] = {p: name for name, p in model.named_parameters()}
    trained = {p for p in names if p.requires_grad and has_values(p)}
    seen = set[int]()
    for path, module in model.named_modules():
        for name, value in itertools.chain(module.named_buffers(recurse=False), vars(module).items()):
            for x in _tensors_in(value, seen):
                names.setdefault(x, f"{path}.{name}".lstrip("."))
    sharers = defaultdict(list)
    for x in filter(has_values, names):
        sharers[memory_of(x)].append(x)
    has_other_users = any(users_of_memory(p) > len(sharers[memory_of(p)]) for p in trained)
    if has_other_users and _outsiders(names, sharers):
        gc.collect()  # a model that was dropped does not count
        for x in _outsiders(names, sharers):
            names[x] = "a parameter outside the model"
            sharers[memory_of(x)].append(x)
    for a, b in itertools.chain(*(itertools.combinations(each, 2) for each in sharers.values())):
        if (a in trained or b in trained) and _overlap(a, b):
            raise ShardingError(
                f"{names[a]} shares its memory with {names[b]}, which sharding cannot keep: training would "
                "make them differ. To tie them, assign one parameter to both places. Else clone one. "
                "If neither is trained, call requires_grad_(False)."
            )


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | set | dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)


def _outsiders(own: Container[torch.Tensor], memories: Container[Any]) -> list[torch.Tensor]:
    """The process's other parameters that lie in these memories."""
    parameters = (x for x in gc.get_objects() if type(x) is nn.Parameter and has_values(x))
    return [x for x in parameters if x not in own and memory_of(x) in memories]


def _extent(x: torch.Tensor) -> range:
    """In bytes."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = _extent(a), _extent(b)
    if first.start >= second.stop or second.start >= first.stop:
        return False
    if a.itemsize != b.itemsize:
        return True
    # Extents can overlap with no element in common, as two columns of one matrix do.
    covered = torch.zeros(a.untyped_storage().nbytes() // a.itemsize, dtype=torch.bool, device="cpu")
    covered.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(covered.as_strided(b.shape, b.stride(), b.storage_offset()).any())
