"""Tiles for the norms. A tile spans whole rows, so that a row is read from memory once."""

from dataclasses import dataclass

from tpcompile_kernels.operands import block_covering, ceil_div
from tpcompile_kernels.runtime import Target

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
