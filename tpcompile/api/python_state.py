"""Records the Python state that a forward can reach, and puts it back.

Running a copy would not do: hooks and patched methods are closures over the original, and tables outside
the model find its modules by identity.
"""

import collections
import functools
import itertools
import operator
import random
import site
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from tpcompile.compat import on_real_tensors
from tpcompile.compat.hooks import global_forward_hooks, version_restorer

# Their logs, queues, meshes and caches belong to the process, and other threads use them.
_MACHINERY = sys.stdlib_module_names | {"torch", "tpcompile"}
_PLAIN_DATA = {"argparse", "collections", "functools", "types", "weakref"}
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_CACHED_FUNCTION = type(functools.cache(len))
_MAX_ARRAY_BYTES = 2**24  # a larger array is likely a data set, and too costly to copy
_ABSENT = object()


class Snapshot:
    """The state of the model, `others` and the random generators. Tensors are listed, but not copied."""

    def __init__(self, model: nn.Module, *others: Any) -> None:
        self.tensors: set[torch.Tensor] = set()
        self._undo: list[Callable[[], object]] = []
        self._homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
        self._libraries = (*site.getsitepackages(), site.getusersitepackages())
        self._numpy: Any = sys.modules.get("numpy")
        self._note_generator(random.getstate, random.setstate)
        if self._numpy:
            self._note_generator(self._numpy.random.get_state, self._numpy.random.set_state)
        generators = (torch.default_generator, *torch.cuda.default_generators)
        waiting, seen = [model, *others, *generators, *global_forward_hooks()], {}
        with on_real_tensors():
            while waiting:
                if type(value := waiting.pop()) not in _ATOMS and id(value) not in seen:
                    seen[id(value)] = value  # so that its id is not used again
                    waiting += self._note(value)

    def restore(self) -> None:
        with on_real_tensors():
            for undo in self._undo:
                undo()

    def _note(self, value: Any) -> Iterator[Any]:
        """Yields what `value` leads to."""
        kind = type(value)  # a proxy could deceive `isinstance`
        if issubclass(kind, type):
            yield from self._note_class(value)
        elif kind is types.FunctionType:
            yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
            yield from self._note_globals(value.__globals__, set(_names_in(value.__code__)))
        elif kind is types.CellType:
            yield self._note_attribute(value, "cell_contents")
        elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
            yield from (getattr(value, name, None) for name in ("__self__", "__func__"))
        elif kind is property:
            yield from (value.fget, value.fset)
        elif issubclass(kind, torch.Tensor):
            self.tensors.add(value)
            self._undo.append(version_restorer(value))
            yield vars(value)
        else:
            yield from self._note_contents(value)
            package = _package_of(kind.__module__)
            if issubclass(kind, nn.Module) or package in _PLAIN_DATA or package not in _MACHINERY:
                yield from self._note_fields(value)

    def _note_contents(self, value: Any) -> Iterable[Any]:
        kind, numpy = type(value), self._numpy
        for base in (collections.OrderedDict, dict, list, set, collections.deque):
            if issubclass(kind, base):
                contents = _contents(base, value)
                self._undo.append(functools.partial(_refill, base, value, contents))
                return contents
        if issubclass(kind, tuple | frozenset):
            return value
        if issubclass(kind, functools.partial):
            return value.func, value.args, value.keywords
        if kind is _CACHED_FUNCTION:  # its entries cannot be removed one by one
            misses = value.cache_info().misses
            self._undo.append(lambda: value.cache_info().misses == misses or value.cache_clear())
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self._note_generator(value.getstate, value.setstate)
        elif kind is torch.Generator or (numpy and kind is numpy.random.RandomState):
            self._note_generator(value.get_state, value.set_state)
        elif numpy and kind is numpy.random.Generator:
            self._note_attribute(value.bit_generator, "state")
        elif numpy and kind is numpy.ndarray and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
            old = value.copy()
            self._undo.append(lambda: value.tobytes() == old.tobytes() or numpy.copyto(value, old))
        return ()

    def _note_fields(self, value: Any) -> Iterator[Any]:
        yield self._note_attribute(value, "__class__")
        yield _attribute(value, "__dict__")
        for base in type(value).__mro__:
            if "__slots__" in vars(base):
                slots = [name for name, x in vars(base).items() if type(x) is types.MemberDescriptorType]
                yield from (self._note_attribute(value, name) for name in slots)

    def _note_class(self, kind: type) -> Iterator[Any]:
        yield from kind.__bases__
        if not self._is_users(vars(sys.modules.get(kind.__module__, sys))):
            return
        members = dict(vars(kind))

        def undo() -> None:
            for name in vars(kind).keys() - members.keys():
                delattr(kind, name)
            for name, member in members.items():
                if vars(kind).get(name, _ABSENT) is not member:
                    setattr(kind, name, member)

        self._undo.append(undo)
        yield from members.values()

    def _note_globals(self, table: dict[str, Any], names: set[str], depth: int = 2) -> Iterator[Any]:
        """Only those that a function names, also as `package.module.name`."""
        if not self._is_users(table):
            return
        entries = {name: table[name] for name in names & table.keys()}
        self._undo.append(lambda: table.update(entries))
        for value in entries.values():
            if not issubclass(type(value), types.ModuleType):
                yield value
            elif depth:
                yield from self._note_globals(vars(value), names, depth - 1)

    def _is_users(self, table: dict[str, Any]) -> bool:
        """Whether these are the globals of a script, or of a file that defines one of the model's layers."""
        name = table.get("__name__")
        if _package_of(name) in _MACHINERY:
            return False
        return name in self._homes or not (table.get("__file__") or "").startswith(self._libraries)

    def _note_attribute(self, owner: Any, name: str) -> Any:
        old = _attribute(owner, name)

        def undo() -> None:
            if _attribute(owner, name) is old:
                return
            if old is _ABSENT:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, old)

        self._undo.append(undo)
        return old

    def _note_generator(self, get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        self._undo.append(functools.partial(set_state, get_state()))


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty cell raises the second
        return _ABSENT


def _contents(base: Any, container: Any) -> list[Any]:
    """Keys and values alternate. The methods of `base` bypass a subclass's, which may refuse or compute."""
    if issubclass(base, dict):
        return list(itertools.chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def _refill(base: Any, container: Any, contents: list[Any]) -> None:
    now = _contents(base, container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)
