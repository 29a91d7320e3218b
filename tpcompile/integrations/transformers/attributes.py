"""Steps in where transformers reads one of its own attributes of a module."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tpcompile.compat import skip_code

_MISSING = object()
# `__dict__` by another name. Torch 2.11 traces `self.__dict__[name]` as `self.name`, which would recurse.
_DICT = {"_tpcompile_dict": vars(nn.Module)["__dict__"]}


def intercepted(
    base: type,
    name: str,
    read: Callable[[Any, Any], Any],
    default: Any = _MISSING,
    after_store: Callable[[nn.Module], None] | None = None,
) -> dict[str, Any]:
    """The member by which the attribute reads as `read(module, value)`. The value stays in `__dict__`."""
    default = getattr(base, name, default)
    if hasattr(default, "__get__"):  # the class has its own property or method
        return {}

    def get(self: Any) -> Any:
        if name in self._tpcompile_dict:
            return read(self, self._tpcompile_dict[name])
        if default is _MISSING:
            raise AttributeError(name)
        return read(self, default)

    def store(self: Any, value: Any) -> None:
        self._tpcompile_dict[name] = value
        if after_store:
            after_store(self)

    def delete(self: Any) -> None:
        if self._tpcompile_dict.pop(name, _MISSING) is _MISSING:
            raise AttributeError(name)

    skip_code(get.__code__)
    return {name: property(get, store, delete)} | _DICT
