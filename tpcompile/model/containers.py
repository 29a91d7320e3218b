"""Reaches the tensors in lists, tuples, dicts and dataclasses, in code that Dynamo can trace."""

import copy
import dataclasses
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch


def mapped(value: Any, kind: type, function: Callable[..., Any], *more: Any) -> Any:
    if isinstance(value, kind):
        return function(value, *more)
    if (items := items_of(value)) is None or not holds_any(items.values(), kind):
        return value
    return rebuilt(value, {key: mapped(item, kind, function, *more) for key, item in items.items()})


def holds_any(values: Any, kind: type) -> bool:
    for value in values:
        if isinstance(value, kind):
            return True
        items = None if value is None or isinstance(value, torch.Tensor) else items_of(value)
        if items is not None and holds_any(items.values(), kind):
            return True
    return False


def items_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return {key: item for key, item in value.items()}  # noqa: C416  # Dynamo cannot call dict() on all
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if _is_record(type(value)):
        return {name: getattr(value, name) for name in _fields(type(value))}
    return None


def rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    if _is_record(type(value)):
        return type(value)(**items)
    if type(value) is dict:
        return items
    if isinstance(value, OrderedDict) and torch.compiler.is_dynamo_compiling():  # it cannot copy one
        return OrderedDict(items)
    if type(value) is defaultdict:
        return defaultdict(value.default_factory, items)
    if isinstance(value, dict):
        new = copy.copy(value)
        for key, item in items.items():
            new[key] = item
        return new
    return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())


@torch.compiler.assume_constant_result
def _is_record(kind: type) -> bool:
    """A dataclass whose constructor takes exactly its fields, so that it can be rebuilt from them."""
    return dataclasses.is_dataclass(kind) and tuple(inspect.signature(kind).parameters) == _fields(kind)


@torch.compiler.assume_constant_result
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))
