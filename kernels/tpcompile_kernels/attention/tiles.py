"""Chooses tiles and the order of programs for the attention kernels."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..operands import block_covering, ceil_div, tiled
from ..precision import full_precision
from ..runtime import Runner, Target
from .scoring import Scoring

MAX_SPLITS = 128  # of one head's cache


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    width: int  # of one slice of a head
    warps: int
    stages: int
    room: int = 2  # it has registers for neither (0), one (1) or both (2) of a mask and a soft cap
    specialized: bool = False  # warps of their own issue the loads
    dk_apart_from_dv: bool = False  # two launches, where two accumulators exceed the registers
    residents: int = 1  # the decoding programs to start for each multiprocessor

    def width_for(self, heads: Tensor) -> int:
        """Keys and values may differ in size, and the narrower get narrower tiles."""
        return min(self.width, block_covering(heads.shape[3]))

    def slices(self, heads: Tensor) -> int:
        return ceil_div(heads.shape[3], self.width)

    def over(self, heads: Tensor, rows: int, target: Target) -> Any:
        """The kernel argument that reads or writes `rows` rows of an aligned tensor at a time."""
        return tiled(heads, rows, self.width_for(heads), target)

    def arguments(self, q: Tensor, v: Tensor, target: Target) -> dict[str, Any]:
        return {
            "QUERIES": self.queries,
            "KEYS": self.keys,
            "WIDTH": self.width_for(q),
            "SLICES": self.slices(q),
            "VALUE_WIDTH": self.width_for(v),
            "VALUE_SLICES": self.slices(v),
            "PRECISION": full_precision(q.dtype, target),
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


# Each kernel's candidates, by the bytes of an element and the largest head size that they serve.
# The `queries` of every dkdv tile divides that of every dq tile, which pads the row statistics for both.
_Table = dict[tuple[int, int], dict[str, list[Tile]]]

# The warps of one program move in step, so its tensor cores rest during the softmax. The alternatives
# at head size 128 fill that gap with a second program on the multiprocessor, or with specialised warps.
_HOPPER: _Table = {
    (2, 64): {
        "forward": [Tile(128, 64, 64, 4, 3, room=0), Tile(128, 128, 64, 8, 3)],
        "dq": [Tile(128, 64, 64, 8, 3)],
        "dkdv": [Tile(64, 64, 64, 4, 3)],
        "decode": [Tile(64, 128, 64, 4, 3, residents=2), Tile(64, 128, 64, 4, 3, residents=3)],
    },
    (2, 128): {
        "forward": [
            Tile(128, 128, 128, 8, 3),
            Tile(64, 64, 128, 4, 3),
            Tile(128, 128, 128, 4, 2, room=0, specialized=True),
        ],
        "dq": [Tile(128, 64, 128, 8, 3), Tile(64, 64, 128, 4, 2)],
        "dkdv": [Tile(64, 128, 128, 8, 3, room=1), Tile(32, 64, 128, 4, 3), Tile(64, 64, 128, 4, 2, room=0)],
        "decode": [Tile(64, 64, 128, 4, 3, residents=count) for count in (2, 3, 1)],
    },
    (2, 256): {
        "forward": [Tile(128, 64, 256, 8, 2)],
        "dq": [Tile(128, 32, 256, 8, 2)],
        "dkdv": [Tile(32, 128, 256, 8, 2, dk_apart_from_dv=True)],
        "decode": [Tile(64, 32, 256, 4, 3, residents=count) for count in (2, 1)],
    },
    (4, 64): {
        "forward": [Tile(64, 32, 64, 4, 3)],
        "dq": [Tile(64, 32, 32, 4, 3)],
        "dkdv": [Tile(16, 64, 32, 4, 3)],
        "decode": [Tile(64, 32, 64, 4, 3, residents=2)],
    },
    (4, 256): {
        "forward": [Tile(64, 32, 64, 4, 3)],
        "dq": [Tile(64, 16, 64, 4, 3)],
        "dkdv": [Tile(16, 64, 64, 4, 3)],
        "decode": [Tile(64, 32, 64, 4, 3, residents=2)],
    },
}

# These fit the 99 KiB of shared memory that every GPU from sm_80 on has, and the 64 KiB of gfx942.
_PORTABLE: _Table = {
    (2, 128): {
        "forward": [Tile(128, 32, 128, 8, 3)],
        "dq": [Tile(64, 32, 128, 4, 3)],
        "dkdv": [Tile(16, 64, 128, 4, 3)],
        "decode": [Tile(64, 32, 128, 4, 3, residents=2)],
    },
    (2, 256): {
        "forward": [Tile(64, 16, 256, 4, 3)],
        "dq": [Tile(64, 16, 256, 4, 2)],
        "dkdv": [Tile(16, 64, 256, 4, 2, dk_apart_from_dv=True)],
        "decode": [Tile(16, 32, 256, 4, 2, residents=2)],
    },
    (4, 64): {
        "forward": [Tile(64, 32, 64, 4, 2)],
        "dq": [Tile(64, 16, 32, 4, 2)],
        "dkdv": [Tile(16, 64, 32, 4, 2, dk_apart_from_dv=True)],
        "decode": [Tile(16, 32, 32, 4, 2, residents=2)],
    },
    (4, 256): {
        "forward": [Tile(64, 32, 32, 4, 2)],
        "dq": [Tile(64, 16, 32, 4, 2)],
        "dkdv": [Tile(16, 64, 32, 4, 2, dk_apart_from_dv=True)],
        "decode": [Tile(16, 32, 32, 4, 2, residents=2)],
    },
}

_CPU_BLOCK = 256  # the interpreter's time goes by the number of operations more than by their size


def choose_tile(runner: Runner, kernel: str, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tile:
    """`kernel` is "forward", "dq", "dkdv" or "decode"."""
    target = runner.target
    batch, heads, q_length, head_size = q.shape
    whole_head = block_covering(max(head_size, v.shape[3]))
    rows = block_covering(q_length * heads // k.shape[1] if kernel == "decode" else q_length)
    if target.is_cpu:
        keys = block_covering(k.shape[2])
        candidates = [Tile(min(_CPU_BLOCK, rows), min(_CPU_BLOCK, keys), whole_head, warps=1, stages=1)]
    else:
        table = _HOPPER if target.is_hopper else _PORTABLE
        row = table[min(key for key in table if key >= (q.element_size(), whole_head))]
        extras = (scoring.mask is not None) + bool(scoring.softcap)
        candidates = [
            replace(
                tile,
                queries=min(tile.queries, rows) if kernel == "decode" else tile.queries,
                width=min(tile.width, whole_head),
                stages=min(tile.stages, 2) if target.amd_architecture else tile.stages,
            )
            for tile in row[kernel]
            if tile.room >= extras
        ]
        programs = batch * heads * ceil_div(q_length, candidates[0].queries)
        if kernel in ("forward", "dq") and 2 * programs <= target.multiprocessors:
            candidates.sort(key=lambda tile: tile.queries)  # smaller tiles occupy more of the GPU
    return runner.choose(f"attention_{kernel}", scoring.problem(q, k, v), candidates)


def l2_group_size(target: Target, streamed: Tensor, sharing: int, limit: int) -> int:
    """How many heads run at the same time, so that the tensors which they stream fit in half of L2.

    Each `sharing` heads stream the same pair, such as K and V, shaped like one head of `streamed`. Within
    a group the longest programs of all heads start first, which evens out causal work.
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


def cache_splits(target: Target, tile: Tile, programs: int, keys: int) -> int:
    """How many ways to split `keys` keys, so that all `programs * splits` programs run at once."""
    fitting = target.multiprocessors * tile.residents // programs
    return max(1, min(fitting, ceil_div(keys, 2 * tile.keys), MAX_SPLITS))
