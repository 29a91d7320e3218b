"""One call of an op, on real or fake tensors, with no graph around it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx.node import map_aggregate

from tpcompile.compat import OpOverload, schema_of
from tpcompile.layout import Shape, Size
from tpcompile.layout.sizes import plain


def size_of(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    # If an expression equals 0 or 1, PyTorch gives some tensors the number and others the expression.
    # Taking the number makes their sizes agree.
    is_degenerate = not size.node.expr.is_Atom and size.node.hint in (0, 1)
    return int(size) if is_degenerate else plain(size.node.expr)


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(size_of(size) for size in tensor.shape)


@dataclass(frozen=True, eq=False)
class Call:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    def __str__(self) -> str:
        args, kwargs = self.map(lambda x: f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}")
        listed = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"{self.op}({', '.join(listed)})".replace("'", "")

    @cached_property
    def operands(self) -> list[torch.Tensor]:
        """The tensor arguments, in order, with lists flattened."""
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return [value for value in found if isinstance(value, torch.Tensor)]

    @cached_property
    def results(self) -> list[Any]:
        return list(self.result) if isinstance(self.result, list | tuple) else [self.result]

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument by its name in the op's schema, defaults included."""
        arguments = schema_of(self.op).arguments
        given = dict(zip((argument.name for argument in arguments), self.args, strict=False)) | self.kwargs
        defaults = {a.name: a.default_value for a in arguments if a.name not in given}
        return given | defaults

    def dim(self, name: str = "dim") -> int:
        """An argument that names a dimension of the first operand, made non-negative."""
        return self.named[name] % max(1, self.operands[0].ndim)

    def dims(self, name: str = "dim") -> set[int]:
        """Likewise for any number of dimensions, where none at all means every one."""
        given, ndim = self.named.get(name), self.operands[0].ndim
        listed = [given] if isinstance(given, int) else given or range(ndim)
        return {dim % ndim for dim in listed} if ndim else set()

    def with_operands(self, operands: Iterable[torch.Tensor]) -> "Call":
        queue = iter(operands)
        args, kwargs = self.map(lambda _: next(queue))
        return replace(self, args=args, kwargs=dict(kwargs))

    def map(self, function: Callable[[torch.Tensor], Any]) -> Any:
        """The args and kwargs, with `function` of each tensor in its place."""
        return map_aggregate(
            (self.args, self.kwargs), lambda x: function(x) if isinstance(x, torch.Tensor) else x
        )

    def run(self, /, **changes: Any) -> Any:
        """Calls the op, with some arguments replaced by name."""
        if not changes:
            return self.op(*self.args, **self.kwargs)
        names = [argument.name for argument in schema_of(self.op).arguments]
        args = [changes.pop(name, value) for name, value in zip(names, self.args, strict=False)]
        return self.op(*args, **(self.kwargs | changes))
