"""Prepares tensors for `tile_access`, whose loads and stores are all 16 bytes wide.

Any order of strides is used in place if rows are dense and start on 16-byte boundaries. Other
tensors pass through one padded copy, which costs less than narrow loads in a kernel's inner loop.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tpcompile_kernels.runtime import Target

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


def _padded_shape(tensor: Tensor) -> tuple[int, ...]:
    vector = VECTOR_BYTES // tensor.element_size()
    return (*tensor.shape[:-1], max(1, ceil_div(tensor.shape[-1], vector)) * vector)


def readable(tensor: Tensor) -> Tensor:
    """`tensor` itself, or an aligned copy whose added columns are zero."""
    if is_aligned(tensor):
        return tensor
    staged = tensor.new_empty(_padded_shape(tensor))
    staged[..., : tensor.shape[-1]] = tensor
    staged[..., tensor.shape[-1] :] = 0
    return staged


@contextmanager
def writable(*outputs: Tensor) -> Iterator[list[Tensor]]:
    """Aligned tensors to write, whose contents are in `outputs` when the block ends."""
    staged = [out if is_aligned(out) else out.new_empty(_padded_shape(out)) for out in outputs]
    yield staged
    for out, written in zip(outputs, staged, strict=True):
        if written is not out:
            out.copy_(written[..., : out.shape[-1]])


def tiled(tensor: Tensor, rows: int, columns: int, target: Target) -> Any:
    """An aligned tensor as the kernel argument that reads or writes `[rows, columns]` tiles of it."""
    shape = list(tensor.shape)
    # PyTorch leaves the stride of a dimension of size 1 arbitrary, and the copy engine checks it.
    strides = [stride if size > 1 else shape[-1] for size, stride in zip(shape, tensor.stride(), strict=True)]
    if target.uses_descriptors:
        return TensorDescriptor(tensor, shape, strides, [1] * (tensor.ndim - 2) + [rows, columns])
    return (tensor, shape[-2], shape[-1], strides[-2], *strides[:-2])
