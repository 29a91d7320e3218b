"""Prepares tensors for `tile_access`, whose loads and stores are all 16 bytes wide.

Any order of strides is used in place if rows are dense and start on 16-byte boundaries. Other
tensors pass through one padded copy, which costs less than narrow loads in a kernel's inner loop.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .runtime import Target

VECTOR_BYTES = 16
MAX_TILE_ROWS = 512
MAX_ROW_STRIDE = 2**31 // MAX_TILE_ROWS  # offsets within a tile are 32-bit


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def block_covering(size: int) -> int:
    """The least power of two that holds `size` and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def is_aligned(tensor: Tensor) -> bool:
    vector = VECTOR_BYTES // tensor.element_size()
    *outer, (columns, column_stride) = zip(tensor.shape, tensor.stride(), strict=True)
    rows, row_stride = outer[-1]
    return (
        column_stride == 1
        and columns > 0
        and columns % vector == 0
        and tensor.data_ptr() % VECTOR_BYTES == 0
        and (rows == 1 or row_stride <= MAX_ROW_STRIDE)
        and all(size == 1 or (stride > 0 and stride % vector == 0) for size, stride in outer)
    )


def padded_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An aligned tensor on the device of `like`, with as few columns added to `shape` as that takes."""
    vector = VECTOR_BYTES // dtype.itemsize
    return like.new_empty((*shape[:-1], max(1, ceil_div(shape[-1], vector)) * vector), dtype=dtype)


def readable(tensor: Tensor) -> Tensor:
    """`tensor` itself, or an aligned copy whose added columns are zero."""
    if is_aligned(tensor):
        return tensor
    staged = padded_empty(tensor, tensor.shape, tensor.dtype)
    staged[..., : tensor.shape[-1]] = tensor
    staged[..., tensor.shape[-1] :] = 0
    return staged


@contextmanager
def writable(*outputs: Tensor) -> Iterator[list[Tensor]]:
    """Aligned tensors to write, whose contents are in `outputs` when the block ends."""
    staged = [out if is_aligned(out) else padded_empty(out, out.shape, out.dtype) for out in outputs]
    yield staged
    for out, written in zip(outputs, staged, strict=True):
        if written is not out:
            out.copy_(written[..., : out.shape[-1]])


def _strides(tensor: Tensor) -> list[int]:
    # PyTorch leaves the stride of a dimension of size 1 arbitrary, and the copy engine checks it.
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride if size > 1 else tensor.shape[-1] for size, stride in pairs]


def addressed(tensor: Tensor) -> tuple[Any, ...]:
    """An aligned tensor as the kernel argument that reads or writes its tiles through pointers."""
    strides = _strides(tensor)
    return (tensor, *tensor.shape[-2:], strides[-2], *strides[:-2])


def tiled(tensor: Tensor, rows: int, columns: int, target: Target) -> Any:
    """An aligned tensor as the kernel argument that reads or writes `[rows, columns]` tiles of it."""
    if not target.uses_descriptors:
        return addressed(tensor)
    block = [1] * (tensor.ndim - 2) + [rows, columns]
    return TensorDescriptor(tensor, list(tensor.shape), _strides(tensor), block)
