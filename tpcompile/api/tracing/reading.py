"""Lets traced code read tensors' values, so that `.item()`, `nonzero` and `if x:` give one static graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpcompile.compat import (
    OpOverload,
    TorchDispatchMode,
    aten,
    is_fake,
    on_real_tensors,
    tree_leaves,
    tree_map_only,
)
from tpcompile.compat.modes import is_plain_or_fake, without_function_overrides
from tpcompile.compat.patches import listing_fake_tensors

from .values import Values, is_static

_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, Tensor.new_tensor: 1}  # the position of the data


class Reader(TorchDispatchMode):
    """Answers the ops whose result, or its size, depends on values. The tracer sees all others."""

    supports_higher_order_operators = True

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values, self.has_read = values, False

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self, _Conversions(self), listing_fake_tensors(lambda x: self.convert(Tensor.tolist, x)):
            yield

    def convert(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` with each fake tensor's values in its place."""
        self.has_read = True
        args, kwargs = tree_map_only(Tensor, self.values.read, (args, kwargs))
        with on_real_tensors(), without_function_overrides():
            return function(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(map(is_plain_or_fake, types)):
            return NotImplemented  # the subclass turns it into ops on plain tensors, which come back here
        if not isinstance(op, OpOverload) or op.namespace == "prim":
            return op(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not all(map(is_static, tensors)):
            return self.values.run(op, args, kwargs)
        if op is aten.index.Tensor:
            args = args[0], [each for index in args[1] for each in self._as_integers(index)]
        elif torch.Tag.data_dependent_output in op.tags:
            return self.convert(op, *args, **kwargs)
        elif torch.Tag.dynamic_output_shape in op.tags and "out" not in kwargs:
            traced = functools.partial(self._traced, tensors[0].device)
            return tree_map_only(Tensor, traced, self.convert(op, *args, **kwargs))
        return self.values.run(op, args, kwargs)

    def _as_integers(self, index: Tensor | None) -> list[Tensor | None]:
        """The indexed tensor is then not read, and stays connected to the result."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        found = self.convert(torch.nonzero, index, as_tuple=True)
        return [self._traced(index.device, each) for each in found]

    def _traced(self, device: torch.device, real: Tensor) -> Tensor:
        fake = torch.empty(real.shape, dtype=real.dtype, device=device)
        self.values.assign(fake, real)
        return fake


class _Conversions(TorchFunctionMode):
    """The ways to read a tensor that are no ATen ops."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), kwargs or {}
        if func in (Tensor.numpy, Tensor.__array__) and is_fake(args[0]):
            return self.reader.convert(lambda x: func(x.clone(), *args[1:], **kwargs), args[0])
        position = _FROM_DATA.get(func, len(args))
        if position < len(args) and isinstance(args[position], list | tuple):
            args[position] = tree_map_only(Tensor, lambda x: x.tolist(), args[position])
        return func(*args, **kwargs)
