"""Launches that reach each kernel and its main variants, for a runner that only compiles.

They are not `Workload`s, since a collective cannot be run or timed by one rank alone.
"""

import torch
from torch import Tensor

from ..runtime import Runner
from .gather import launch_all_gather_gemm
from .peers import Peers
from .reduce import launch_all_reduce, launch_all_reduce_norm
from .scatter import launch_gemm_reduce_scatter, launch_reduce_scatter


def launch_covering(
    runner: Runner, dtype: torch.dtype = torch.bfloat16, ranks: int = 8, rows: int = 1024, width: int = 4096
) -> None:
    """On meta tensors, by default as one of 8 ranks of Llama 3 8B."""
    peers = Peers(ranks // 2, [torch.empty(2**29, dtype=torch.uint8, device="meta")] * ranks)

    def meta(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    qkv = [meta(features, width) for features in (512, 128, 128)]
    launch_all_gather_gemm(runner, peers, meta(rows, width), qkv, [meta(len(w)) for w in qkv], keep=True)
    launch_gemm_reduce_scatter(runner, peers, [meta(ranks, rows, 1792)] * 2, [meta(1792, width).T] * 2)
    launch_reduce_scatter(runner, peers, meta(ranks, rows, width))
    launch_all_reduce(runner, peers, meta(rows, width))
    launch_all_reduce_norm(
        runner, peers, meta(4, width), meta(4, width), meta(width), None, 1e-5, False, 0, dtype
    )
