"""Launches that reach each kernel and its main variants, for compiling without a GPU."""

from dataclasses import replace

import torch
from torch import Tensor

from bench.kernels.mixtures import MIXTURES
from tpcompile_kernels.attention.workloads import AttentionWorkload, DecodeWorkload
from tpcompile_kernels.collective.gather import launch_all_gather_gemm
from tpcompile_kernels.collective.peers import Peers
from tpcompile_kernels.collective.reduce import launch_all_reduce, launch_all_reduce_norm
from tpcompile_kernels.collective.scatter import launch_gemm_reduce_scatter, launch_reduce_scatter
from tpcompile_kernels.loss.workloads import HeadLossWorkload, MeanLossWorkload
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.norm.workloads import NormWorkload
from tpcompile_kernels.projection.workloads import QkvWorkload, SkinnyWorkload
from tpcompile_kernels.runtime import Runner
from tpcompile_kernels.workload import Workload

_LLAMA = AttentionWorkload(
    training=True, batch=4, heads=16, kv_heads=4, q_length=4096, kv_length=4096, head_size=128, causal=True
)

_DECODING = DecodeWorkload(
    batch=16, heads=16, kv_heads=4, q_length=1, kv_length=8192, head_size=128, causal=True
)

_QWEN, _GPT_OSS = (replace(MIXTURES[name], training=True) for name in ("qwen3_30b", "gpt_oss_120b-ep4"))

COVERING: tuple[Workload, ...] = (
    _LLAMA,
    replace(_LLAMA, mask="bool"),
    replace(_LLAMA, head_size=64),
    replace(_LLAMA, head_size=256, softcap=50.0),
    replace(_LLAMA, dtype="float32"),
    replace(_LLAMA, dtype="float32", head_size=64),
    replace(_DECODING, mask="additive"),
    replace(_DECODING, head_size=64),
    replace(_DECODING, head_size=256),
    replace(_DECODING, dtype="float32"),
    replace(_LLAMA, head_size=192, value_size=128, kv_heads=16),  # DeepSeek-V3
    replace(_LLAMA, head_size=64, sinks="bfloat16", window=128),  # gpt-oss
    replace(_DECODING, head_size=192, value_size=128),
    replace(_DECODING, head_size=64, sinks="bfloat16", mask="additive"),
    # The MLP's workloads reach the backward kernels.
    QkvWorkload(tokens=8192, width=4096, features=(2048, 512, 512), bias=True, rotated=2, head_size=128),
    SkinnyWorkload(tokens=16, width=4096, features=768),
    MlpWorkload(training=True, tokens=8192, width=4096, hidden=7168),
    MlpWorkload(dtype="float32", tokens=2048, width=1024, hidden=4096, activation="gelu_tanh", bias=True),
    MlpWorkload(
        dtype="float32",
        training=True,
        tokens=2048,
        width=1024,
        hidden=4096,
        activation="gelu",
        gated=False,
        transposed=True,
    ),
    MlpWorkload(dtype="float32", tokens=4, width=4096, hidden=512),
    _QWEN,
    replace(_GPT_OSS, experts=8),
    replace(_QWEN, training=False, tokens=16, separate=True, function="gelu_tanh"),
    replace(_GPT_OSS, experts=8, tokens=4),
    replace(_QWEN, dtype="float32", experts=16, packing="plain", function="relu_squared"),
    NormWorkload(training=True, tokens=8192, width=4096),
    NormWorkload(training=True, tokens=8192, width=12288, centered=True),
    MeanLossWorkload(tokens=8192, width=4096, vocabulary=16032),
    MeanLossWorkload(dtype="float32", tokens=16, width=2304, vocabulary=25129, softcap=30.0, bias=True),
    HeadLossWorkload(training=True, tokens=8192, width=4096, vocabulary=32064),
    HeadLossWorkload(dtype="float32", tokens=16, width=2304, vocabulary=25129, softcap=30.0, bias=True),
)


def launch_covering(
    runner: Runner, dtype: torch.dtype = torch.bfloat16, ranks: int = 8, rows: int = 1024, width: int = 4096
) -> None:
    """The collectives, which no rank can run alone. The default sizes are Llama 3 8B's."""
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
