"""One rank's experts in four mixtures of experts."""

from tpcompile_kernels.experts.workloads import ExpertsWorkload

_TOKENS = 8192

# Where a layer's fp64 results would not fit on one GPU, a rank has its share of the experts. It then gets as
# many rows as its own tokens make, as under expert parallelism.
MIXTURES = {
    "qwen3_30b": ExpertsWorkload(tokens=_TOKENS, choices=8, experts=128, width=2048, hidden=768),
    "gpt_oss_120b-ep4": ExpertsWorkload(
        tokens=_TOKENS,
        choices=4,
        experts=32,
        width=2880,
        hidden=2880,
        packing="interleaved",
        alpha=1.702,
        limit=7.0,
        shift=1.0,
        bias=True,
        transposed=True,
    ),
    "mixtral_8x7b": ExpertsWorkload(tokens=_TOKENS, choices=2, experts=8, width=4096, hidden=14336),
    "deepseek_v3-ep8": ExpertsWorkload(tokens=_TOKENS, choices=8, experts=32, width=7168, hidden=2048),
}
