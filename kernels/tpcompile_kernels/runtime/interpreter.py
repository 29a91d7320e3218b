"""Runs an ordinary `triton.jit` kernel on CPU tensors, in a process that can still compile it.

Triton's interpreter holds bf16 as uint16 and computes on those integers. For the length of a
launch, its builder is replaced by one that computes on the values and rounds as a GPU does.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl

from . import triton_private as private
from .target import CPU, Runner, Target

Handle = Any  # the interpreter's value: a numpy array in `data` and a Triton type in `dtype`

_BF16_QUIET_NAN = 0x7FC0
_LANGUAGE_LOCK = threading.Lock()  # interpreting patches triton.language for the whole process


class Interpreter(Runner):
    """Given a GPU's `target`, it runs that GPU's tiles, grid and kind of loads."""

    def __init__(self, target: Target = CPU) -> None:
        self.target = target

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        with _LANGUAGE_LOCK, _interpreting(), np.errstate(all="ignore"):
            values = {
                name: arguments[name]
                if parameter.is_constexpr
                else private.to_kernel_argument(arguments[name])
                for name, parameter in zip(kernel.arg_names, kernel.params, strict=True)
            }
            private.builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                private.builder.set_grid_idx(program, 0, 0)
                kernel(**values)


def _is_bf16(value: Any) -> bool:
    return isinstance(value, private.TensorHandle) and value.dtype.scalar == tl.bfloat16


def _as_fp32(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return private.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bf16(values: np.ndarray) -> Handle:
    """Rounds to the nearest, and to the even neighbour on a tie."""
    values = values.astype(np.float32, copy=False)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return private.TensorHandle(
        np.where(np.isnan(values), _BF16_QUIET_NAN, rounded).astype(np.uint16), tl.bfloat16
    )


def _computed_in_fp32(operation: Callable[..., Handle]) -> Callable[..., Handle]:
    def compute(self: Any, *operands: Any) -> Handle:
        result = operation(self, *map(_as_fp32, operands))
        if result.data.dtype == bool:
            # Triton gives a comparison its operands' type, so broadcasting one would make a mask of numbers.
            return private.TensorHandle(result.data, tl.int1)
        return _as_bf16(result.data) if _is_bf16(operands[0]) else result

    return compute


def _window(descriptor: Any, offsets: list[Handle]) -> tuple[np.ndarray, tuple[slice, ...]]:
    """The memory under a descriptor's block, clipped to the tensor, and where it lies in the block."""
    dtype = private.numpy_dtype(descriptor.base.dtype.element_ty)
    starts = [offset.data.item() for offset in offsets]
    if min(starts) < 0 or starts[-1] * dtype.itemsize % 16:
        raise ValueError(f"a block cannot start at {starts}")
    layout = {
        "version": 3,
        "data": (descriptor.base.data.item(), False),
        "typestr": dtype.str,
        "shape": tuple(size.data.item() for size in descriptor.shape),
        "strides": tuple(stride.data.item() * dtype.itemsize for stride in descriptor.strides),
    }
    tensor = np.asarray(SimpleNamespace(__array_interface__=layout))
    block = zip(starts, descriptor.block_shape, strict=True)
    memory = tensor[tuple(slice(start, start + size) for start, size in block)]
    return memory, tuple(map(slice, memory.shape))


class _RepairedBuilder(private.InterpreterBuilder):
    binary_op = _computed_in_fp32(private.InterpreterBuilder.binary_op)
    unary_op = _computed_in_fp32(private.InterpreterBuilder.unary_op)
    create_fma = _computed_in_fp32(private.InterpreterBuilder.create_fma)

    def get_bf16(self, value: float) -> Handle:
        return _as_bf16(np.array([value]))

    def cast_impl(self, source: Handle, to: Any) -> Handle:
        source = _as_fp32(source)
        return _as_bf16(source.data) if to.scalar == tl.bfloat16 else super().cast_impl(source, to)

    def create_dot(self, left: Handle, right: Handle, total: Handle, *_: Any) -> Handle:
        # numpy reaches BLAS only when both factors already have the type of the result.
        first, second = (
            _as_fp32(factor).data.astype(total.data.dtype, copy=False) for factor in (left, right)
        )
        return private.TensorHandle(first @ second + total.data, total.dtype.scalar)

    # The stock versions of these two compute an address for each element, which dominates a launch.
    def create_descriptor_load(self, descriptor: Any, offsets: list[Handle], *hints: Any) -> Handle:
        if descriptor.padding.name != "PAD_ZERO":
            return super().create_descriptor_load(descriptor, offsets, *hints)
        memory, inside = _window(descriptor, offsets)
        block = np.zeros(descriptor.block_shape, memory.dtype)
        block[inside] = memory
        return private.TensorHandle(block, descriptor.base.dtype.element_ty)

    def create_descriptor_store(self, descriptor: Any, block: Handle, offsets: list[Handle]) -> None:
        memory, inside = _window(descriptor, offsets)
        memory[...] = block.data[inside]


def _refusing_bf16(check: Callable[..., None]) -> Callable[..., None]:
    def refuse(self: Any, inputs: tuple[Any, ...]) -> None:
        check(self, inputs)
        if any(_is_bf16(value.handle) for value in inputs):
            raise TypeError("the interpreter cannot reduce or scan bf16 values: convert them to fp32 first")

    return refuse


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return private.InterpretedFunction(function).rewrite()


def _call_as_python(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _as_python(self.fn)(*args, **kwargs)


@contextmanager
def _interpreting() -> Iterator[None]:
    with ExitStack() as undo:
        # Triton patches the language modules that a function's globals name: here `tl`, there `tl.core`.
        for function in (_call_as_python, tl.cdiv.fn):
            undo.callback(private.patch_language(function).restore)
        patches = private.PatchScope()
        undo.callback(patches.restore)
        patches.set_attr(triton.JITFunction, "__call__", _call_as_python)
        for name, method in inspect.getmembers(tl.tensor, lambda m: isinstance(m, triton.JITFunction)):
            patches.set_attr(tl.tensor, name, _as_python(method.fn))
        # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
        patches.set_attr(private.ReduceScan, "check_tensor", _refusing_bf16(private.ReduceScan.check_tensor))
        patches.set_attr(private.builder, "__class__", _RepairedBuilder)
        # The overflow checks are computed on every integer operation and read only in debug mode.
        unchecked = dataclasses.replace(private.builder.options, sanitize_overflow=False)
        patches.set_attr(private.builder, "options", unchecked)
        yield
