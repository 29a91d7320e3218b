"""Speeds up the interpreter, by having numpy do the commonest operators directly.

Triton builds several types and tensors to broadcast the operands of each, which takes most of a launch.
Operands that need a conversion, and all of 16 bits, still go Triton's way.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import triton.language as tl

from tpcompile_kernels.runtime import interpreter
from tpcompile_kernels.runtime import triton_private as private

Operator = Callable[[tl.tensor, Any], tl.tensor]

_TYPES = {np.dtype(private.numpy_dtype(each)): each for each in (tl.int1, tl.int32, tl.int64, tl.float32)}
_KINDS = {each.name: dtype.kind for dtype, each in _TYPES.items()}
_NUMBERS: dict[str, tuple[type, ...]] = {"i": (int,), "f": (int, float), "b": ()}


def _truncated_quotient(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left - np.fmod(left, right)) // right


# With the kinds of operand that each takes: signed integers, floats and bools.
_ARITHMETIC: dict[str, tuple[Callable[..., np.ndarray], str]] = {
    "add": (np.add, "if"),
    "sub": (np.subtract, "if"),
    "mul": (np.multiply, "if"),
    "truediv": (np.divide, "f"),
    "floordiv": (_truncated_quotient, "i"),
    "mod": (np.fmod, "i"),
    "and": (np.bitwise_and, "ib"),
    "or": (np.bitwise_or, "ib"),
}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}


def _operators() -> Iterator[tuple[str, Operator]]:
    """Stand-ins for methods of `tl.tensor`, which fall back on those that it has now."""
    for name, (function, kinds) in _ARITHMETIC.items():
        yield f"__{name}__", _direct(getattr(tl.tensor, f"__{name}__"), function, kinds)
    for name, function in _COMPARISONS.items():
        yield f"__{name}__", _direct(getattr(tl.tensor, f"__{name}__"), function, "if")


def _direct(stock: Operator, function: Callable[..., np.ndarray], kinds: str) -> Operator:
    def operate(left: tl.tensor, right: Any) -> tl.tensor:
        other = right.value if isinstance(right, tl.constexpr) else right
        kind, data = _KINDS.get(left.dtype.name, "?"), left.handle.data
        if isinstance(other, tl.tensor):
            other_kind, is_block = _KINDS.get(other.dtype.name), left.type.is_block() or other.type.is_block()
            if kind in kinds and kind == other_kind:
                return _tensor(function(data, other.handle.data), is_block)
            if function is np.add and left.dtype.is_ptr() and other_kind == "i":
                addresses = private.builder.create_addptr(left.handle, other.handle).data
                return _tensor(addresses, is_block, left.dtype)
        elif kind in kinds and type(other) in _NUMBERS[kind]:
            return _tensor(function(data, data.dtype.type(other)), left.type.is_block())
        return stock(left, right)

    return operate


def _tensor(data: np.ndarray, is_block: bool, pointer: Any = None) -> tl.tensor:
    element = _TYPES[data.dtype] if pointer is None else pointer.element_ty
    fields = _fields(element, pointer is not None, data.shape if is_block else ())
    tensor = tl.tensor.__new__(tl.tensor)
    vars(tensor).update(fields, handle=private.TensorHandle(data, fields["dtype"]))
    return tensor


@functools.cache
def _fields(element: Any, is_pointer: bool, shape: tuple[int, ...]) -> dict[str, Any]:
    dtype = tl.pointer_type(element) if is_pointer else element
    return vars(tl.tensor(None, tl.block_type(dtype, list(shape)) if shape else dtype))


@contextlib.contextmanager
def _interpreting(stock: Callable[[], Any] = interpreter._interpreting) -> Iterator[None]:
    with stock(), contextlib.ExitStack() as undo:
        patches = private.PatchScope()
        undo.callback(patches.restore)
        for name, operator in _operators():
            patches.set_attr(tl.tensor, name, operator)
        yield


def speed_up(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(interpreter, "_interpreting", _interpreting)
