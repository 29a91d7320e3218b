"""The middle layer: moving and summing runs of elements.

Data is always pushed. A store does not wait for the link as a load does, and every read is local.
"""

import triton
import triton.language as tl

from .buffer import ADDRESSES
from .flags import KernelCall, signal


@triton.jit
def slot_at(call: KernelCall, ranks: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """This call's slot in the buffer of one rank, or of each in a vector."""
    addresses = tl.load(call.table + ADDRESSES + ranks) + call.data
    return tl.multiple_of(addresses.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def copy(source: tl.tensor, destination: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    for start in tl.range(0, count, BLOCK, num_stages=1):
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < count
        tl.store(destination + offsets, tl.load(source + offsets, mask=inside), mask=inside)


@triton.jit
def send(
    call: KernelCall,
    source: tl.tensor,
    count: tl.tensor,
    rank: tl.tensor,
    offset: tl.tensor,
    flag: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Puts `count` elements at `offset` in the slot of `rank`, and raises `flag` there."""
    copy(source, slot_at(call, rank, source.dtype.element_ty) + offset, count, BLOCK)
    signal(call, rank, flag)


@triton.jit
def sum_partials(first: tl.tensor, stride: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Adds in rank order in fp32 and rounds once, so every rank and protocol gives the same bits."""
    total = tl.load(first, mask=inside, other=0.0).to(tl.float32)
    for index in tl.static_range(1, COUNT):
        total += tl.load(first + index * stride, mask=inside, other=0.0).to(tl.float32)
    return total.to(first.dtype.element_ty)
