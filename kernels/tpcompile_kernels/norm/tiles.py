"""Tiles for the norms, and the device functions that load and normalize one.

A tile spans whole rows, so that a row is read once: it is `[ROWS, BLOCK]`, with `BLOCK` at least `WIDTH`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from ..operands import block_covering, ceil_div
from ..runtime import Target

MAX_WIDTH = 2**14  # LayerNorm's two fp32 gradient sums then take half of a multiprocessor's registers
_MAX_WARPS = 16  # AMD's limit; on NVIDIA it leaves each thread 128 registers
_STAGE_ELEMENTS = 8192  # the most that backward can keep in registers, beside its sums
_INTERPRETED_ELEMENTS = 2**16


@dataclass(frozen=True)
class ForwardTile:
    rows: int
    warps: int


@dataclass(frozen=True)
class BackwardTile:
    rows: int
    warps: int
    stages: int  # above 1, later rows are fetched into shared memory during the work on these
    residents: int  # programs for each multiprocessor
    reread: bool = False  # loads a row a second time, from the cache, where registers cannot hold it


def _interpreted_rows(rows: int, block: int) -> int:
    return min(block_covering(rows), _INTERPRETED_ELEMENTS // block)


def forward_tiles(target: Target, rows: int, width: int) -> tuple[ForwardTile, ...]:
    block = block_covering(width)
    if target.is_cpu:
        return (ForwardTile(_interpreted_rows(rows, block), warps=1),)
    tile_rows = max(1, 1024 // block)
    per_warp = 8 * (64 if target.amd_architecture else 32)  # one 16-byte load for each thread
    spread = ForwardTile(tile_rows, min(_MAX_WARPS, tile_rows * block // per_warp))
    if block == MAX_WIDTH:
        return (spread,)
    compact = ForwardTile(tile_rows, spread.warps // 2)
    # Few rows wait on latency, which more warps shorten. Many rows gain from more resident programs.
    return (spread, compact) if ceil_div(rows, tile_rows) <= target.multiprocessors else (compact, spread)


def backward_tiles(target: Target, rows: int, width: int, loaded_bytes: int) -> tuple[BackwardTile, ...]:
    """`loaded_bytes` are read for each element of the result."""
    block = block_covering(width)
    if target.is_cpu:
        return (BackwardTile(_interpreted_rows(rows, block), warps=1, stages=1, residents=1),)
    if block == MAX_WIDTH:
        return (BackwardTile(1, _MAX_WARPS, stages=1, residents=1, reread=True),)
    elements = max(block, _STAGE_ELEMENTS // 2)
    direct = BackwardTile(elements // block, elements // 512, stages=1, residents=_STAGE_ELEMENTS // elements)
    buffers = min(2, target.shared_memory * 2 // 3 // (_STAGE_ELEMENTS * loaded_bytes))
    if buffers == 0 or target.amd_architecture:
        return (direct,)
    # Each program writes a row of partial sums, so one that prefetches causes less traffic than two.
    return BackwardTile(_STAGE_ELEMENTS // block, _MAX_WARPS, stages=1 + buffers, residents=1), direct


def strided_rows(matrix: Tensor | None) -> tuple[Tensor, int] | None:
    """The argument that `load_rows` takes. Only a matrix whose rows are not dense is copied."""
    if matrix is None:
        return None
    dense = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return dense, dense.stride(0)


@triton.jit
def load_rows(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, EVICTION: tl.constexpr
) -> tl.tensor:
    """In fp32, and zero where not `inside`. `rows` is a column of 64-bit row numbers."""
    addresses = matrix[0] + rows * matrix[1] + columns
    return tl.load(addresses, mask=inside, other=0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def load_parameter(
    vector: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(vector + columns, mask=columns < WIDTH, other=0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def normalize_rows(
    values: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
) -> tl.tuple:
    """The normed rows, and their means and reciprocal deviations as `[ROWS, 1]`, all in fp32.

    `values` is fp32, and zero from column `WIDTH` on. `weight` and `bias` are pointers or None.
    """
    BLOCK: tl.constexpr = values.shape[1]
    # Loaded first, the parameters arrive during the reductions.
    if weight is not None:
        scale = load_parameter(weight, WIDTH, BLOCK, "")
    if bias is not None:
        shift = load_parameter(bias, WIDTH, BLOCK, "")
    mean = tl.zeros((values.shape[0], 1), tl.float32)
    if CENTERED:
        mean = tl.sum(values, 1, keep_dims=True) / WIDTH
        values = tl.where(tl.arange(0, BLOCK)[None, :] < WIDTH, values - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    normed = values * rstd
    if weight is not None:
        normed *= scale + weight_offset
    if bias is not None:
        normed += shift
    return normed, mean, rstd
