"""Chooses tiles and the order of programs for the attention kernels."""

from dataclasses import dataclass

from torch import Tensor

from tpcompile_kernels.operands import block_covering
from tpcompile_kernels.precision import Arithmetic, arithmetic_for
from tpcompile_kernels.runtime import Target


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionTiles:
    forward: Tile
    dq: Tile
    dkdv: Tile  # its `queries` divides that of `dq`, which pads the row statistics that it reads
    dk_apart_from_dv: bool = False  # two launches, where two accumulators exceed the registers


# By arithmetic and by the head size rounded up to a power of two, 64 at least.
_HOPPER: dict[tuple[Arithmetic, int], AttentionTiles] = {
    ("half", 64): AttentionTiles(Tile(128, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    ("half", 128): AttentionTiles(Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
    ("half", 256): AttentionTiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(32, 128, 8, 2), True),
}

# These fit 99 KiB, the least shared memory of any GPU from sm_80 on.
_PORTABLE: dict[tuple[Arithmetic, int], AttentionTiles] = {
    ("half", 64): AttentionTiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
}

_CPU_BLOCK = 256  # the interpreter's time goes by the number of operations more than by their size


def choose_tiles(target: Target, q: Tensor, k: Tensor) -> AttentionTiles:
    if target.is_cpu:
        queries, keys = (min(_CPU_BLOCK, block_covering(tensor.shape[2])) for tensor in (q, k))
        tile = Tile(queries, keys, warps=1, stages=1)
        return AttentionTiles(tile, tile, tile)
    table = _HOPPER if target.is_hopper else _PORTABLE
    return table[arithmetic_for(q.dtype), max(64, block_covering(q.shape[3]))]


def heads_in_l2(target: Target, streamed: Tensor, sharing: int, limit: int) -> int:
    """How many heads to work on at once, if `sharing` of them stream two heads shaped like `streamed`'s.

    Within such a band, the longest programs of all heads start first, which evens out causal work.
    """
    _, _, length, head_size = streamed.shape
    pair_bytes = 2 * length * head_size * streamed.element_size()
    return min(limit, sharing * max(1, target.l2_cache // 2 // pair_bytes))


def group_splits(target: Target, programs: int, group: int) -> int:
    """Into how many programs to split the query heads that add to one block of dk and dv.

    A tensor-parallel shard often has a single key head, whose blocks alone leave the GPU half idle.
    """
    if target.is_cpu:
        return 1
    divisors = (splits for splits in range(1, group) if group % splits == 0)
    return next((splits for splits in divisors if programs * splits >= 2 * target.multiprocessors), group)
