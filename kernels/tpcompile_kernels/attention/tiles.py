"""Chooses tiles and the order of programs for the attention kernels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from tpcompile_kernels.operands import block_covering, ceil_div
from tpcompile_kernels.precision import full_precision
from tpcompile_kernels.runtime import Target


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    width: int  # of one slice of a head
    warps: int
    stages: int

    def slices(self, head_size: int) -> int:
        return ceil_div(head_size, self.width)

    def arguments(self, q: Tensor) -> dict[str, Any]:
        return {
            "QUERIES": self.queries,
            "KEYS": self.keys,
            "WIDTH": self.width,
            "SLICES": self.slices(q.shape[3]),
            "PRECISION": full_precision(q.dtype),
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile  # its `queries` divides that of `dq`, which pads the row statistics that it reads
    dk_apart_from_dv: bool = False  # two launches, where two accumulators exceed the registers


# By the bytes of an element and the largest head size that the tiles serve.
_HOPPER = {
    (2, 64): Tiles(Tile(128, 64, 64, 4, 3), Tile(128, 64, 64, 8, 3), Tile(64, 64, 64, 4, 3)),
    (2, 128): Tiles(Tile(128, 128, 128, 8, 3), Tile(128, 64, 128, 8, 3), Tile(64, 128, 128, 8, 3)),
    (2, 256): Tiles(Tile(128, 64, 256, 8, 2), Tile(128, 32, 256, 8, 2), Tile(32, 128, 256, 8, 2), True),
    (4, 64): Tiles(Tile(64, 32, 64, 4, 3), Tile(64, 16, 64, 4, 3), Tile(32, 64, 32, 4, 3)),
    (4, 256): Tiles(Tile(64, 32, 64, 4, 3), Tile(64, 32, 64, 4, 3), Tile(16, 64, 64, 4, 3)),
}

# These fit 99 KiB, the least shared memory of any GPU from sm_80 on.
_PORTABLE = {
    (2, 64): Tiles(Tile(128, 64, 64, 8, 3), Tile(64, 64, 64, 4, 3), Tile(32, 64, 64, 4, 3)),
    (2, 128): Tiles(Tile(128, 32, 128, 8, 3), Tile(64, 32, 128, 4, 3), Tile(16, 64, 128, 4, 3)),
    (2, 256): Tiles(Tile(64, 16, 256, 4, 3), Tile(64, 16, 256, 4, 2), Tile(16, 64, 256, 4, 2), True),
    (4, 32): Tiles(Tile(64, 32, 32, 4, 3), Tile(64, 16, 32, 4, 3), Tile(16, 64, 32, 4, 3)),
    (4, 256): Tiles(Tile(64, 16, 32, 4, 3), Tile(64, 16, 32, 4, 2), Tile(16, 64, 32, 4, 2), True),
}

_CPU_BLOCK = 256  # the interpreter's time goes by the number of operations more than by their size


def choose_tiles(target: Target, q: Tensor, k: Tensor) -> Tiles:
    whole_head = block_covering(q.shape[3])
    if target.is_cpu:
        queries, keys = (min(_CPU_BLOCK, block_covering(tensor.shape[2])) for tensor in (q, k))
        tile = Tile(queries, keys, whole_head, warps=1, stages=1)
        return Tiles(tile, tile, tile)
    table = _HOPPER if target.is_hopper else _PORTABLE
    tiles = table[min(key for key in table if key >= (q.element_size(), whole_head))]
    forward, dq, dkdv = (replace(tile, width=min(tile.width, whole_head)) for tile in tiles[:3])
    return Tiles(forward, dq, dkdv, tiles.dk_apart_from_dv)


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
