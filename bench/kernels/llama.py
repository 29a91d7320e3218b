"""The work of one rank of Llama 3."""

from bench.kernels.block import Block
from tpcompile_kernels.attention.workloads import AttentionWorkload, DecodeWorkload
from tpcompile_kernels.loss.workloads import HeadLossWorkload, MeanLossWorkload
from tpcompile_kernels.mlp.workloads import MlpWorkload
from tpcompile_kernels.norm.workloads import NormWorkload
from tpcompile_kernels.projection.workloads import QkvWorkload, SkinnyWorkload

HEAD_SIZE, KV_HEADS, VOCABULARY, CONTEXT = 128, 8, 128_256, 8192
_SIZES = {"8b": (4096, 32, 14336), "70b": (8192, 64, 28672)}  # width, heads, hidden


class LlamaShard:
    def __init__(self, model: str, ranks: int) -> None:
        self.name = f"{model}-tp{ranks}"
        self.width, heads, hidden = _SIZES[model]
        self.heads, self.kv_heads, self.hidden = heads // ranks, KV_HEADS // ranks, hidden // ranks
        self.vocabulary = VOCABULARY // ranks

    def attention(self, tokens: int, training: bool) -> AttentionWorkload:
        batch, length = _sequences(tokens)
        return AttentionWorkload(
            training=training,
            batch=batch,
            heads=self.heads,
            kv_heads=self.kv_heads,
            q_length=length,
            kv_length=length,
            head_size=HEAD_SIZE,
            causal=True,
        )

    def decode(self, batch: int) -> DecodeWorkload:
        return DecodeWorkload(
            batch=batch,
            heads=self.heads,
            kv_heads=self.kv_heads,
            q_length=1,
            kv_length=CONTEXT,
            head_size=HEAD_SIZE,
            causal=False,
            mask="padding",  # as over a static cache
        )

    def qkv(self, tokens: int, training: bool) -> QkvWorkload:
        features = tuple(heads * HEAD_SIZE for heads in (self.heads, self.kv_heads, self.kv_heads))
        return QkvWorkload(
            training=training,
            tokens=tokens,
            width=self.width,
            features=features,
            rotated=2,
            head_size=HEAD_SIZE,
            rotary_size=HEAD_SIZE,
        )

    def mlp(self, tokens: int, training: bool) -> MlpWorkload:
        return MlpWorkload(training=training, tokens=tokens, width=self.width, hidden=self.hidden)

    def norm(self, tokens: int, training: bool) -> NormWorkload:
        return NormWorkload(training=training, tokens=tokens, width=self.width)

    def head_loss(self, tokens: int) -> HeadLossWorkload:
        return HeadLossWorkload(training=True, tokens=tokens, width=self.width, vocabulary=self.vocabulary)

    def mean_loss(self, tokens: int) -> MeanLossWorkload:
        return MeanLossWorkload(tokens=tokens, width=self.width, vocabulary=self.vocabulary)

    def projections(self, tokens: int) -> dict[str, SkinnyWorkload]:
        widths = {"down": self.hidden, "out": self.heads * HEAD_SIZE}
        return {
            name: SkinnyWorkload(tokens=tokens, width=width, features=self.width)
            for name, width in widths.items()
        }

    def block(self, tokens: int, training: bool) -> Block:
        batch, length = _sequences(tokens) if training else (tokens, 1)
        return Block(
            batch=batch,
            length=length,
            width=self.width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=HEAD_SIZE,
            hidden=self.hidden,
            context=0 if training else CONTEXT,
        )


def _sequences(tokens: int) -> tuple[int, int]:
    """One sequence, but two for the usual training batch, whose fp64 scores then fit in memory."""
    return (2, 4096) if tokens == 8192 else (1, tokens)


# TP 8 comes first, as most jobs use it, and then the largest shards.
RANKS = [LlamaShard(*rank) for rank in [("8b", 8), ("70b", 8), ("8b", 2), ("70b", 2), ("8b", 4), ("70b", 4)]]
