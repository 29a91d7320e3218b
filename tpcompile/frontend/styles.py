"""Named styles, as Hugging Face and `torch.distributed.tensor.parallel` spell them.

A style only says how parameters are stored. Where activations live follows from propagation.
"""

import sys
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.distributed.tensor import parallel

from ..errors import ShardingError, suggestion


class Style(NamedTuple):
    splits: Literal["outputs", "inputs", "experts"] | None
    sequence_parallel: bool = False


_COLWISE = (
    "colwise",
    "colwise_rep",
    "colwise_gather_output",
    "packed_colwise",
    "local_colwise",
    "unit_colwise",
)
_ROWWISE = (
    "rowwise",
    "rowwise_rep",
    "rowwise_split_input",
    "packed_rowwise",
    "local_rowwise",
    "unit_rowwise",
)
_REPLICATED = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")
_STYLES = {
    **dict.fromkeys([*_COLWISE, "embedding_colwise"], Style("outputs")),
    **dict.fromkeys([*_ROWWISE, "embedding_rowwise"], Style("inputs")),
    **dict.fromkeys(_REPLICATED, Style(None)),
    "grouped_gemm": Style("experts"),
    "sequence_parallel": Style(None, sequence_parallel=True),
}
# These tell Hugging Face where to put a collective, which the compiler works out for itself.
COLLECTIVE_HINTS = ("all_reduce", "gather", "local", "moe_tp_experts", "moe_identity_expert")


def is_style(entry: Any) -> bool:
    return isinstance(entry, str | parallel.ParallelStyle)


def parse_style(entry: str | parallel.ParallelStyle) -> Style:
    if isinstance(entry, str):
        if entry not in _STYLES:
            raise ShardingError(f"There is no style {entry!r}. {suggestion(entry, _STYLES)}")
        return _STYLES[entry]
    if type(entry) is parallel.SequenceParallel:
        return Style(None, sequence_parallel=True)
    if type(entry) not in (parallel.ColwiseParallel, parallel.RowwiseParallel):
        raise ShardingError(
            f"The style {type(entry).__name__} is not supported. Remove it: activations are placed for you, "
            "and mark_sharding overrides that."
        )
    layouts = (*entry.input_layouts, *entry.output_layouts)  # type: ignore[attr-defined]
    dims = {layout.dim for layout in layouts if layout.is_shard()}
    if dims - {1, -1} or any(layout.is_partial() for layout in layouts):
        raise ShardingError(
            f"{type(entry).__name__} with the layouts {layouts} is not supported. Leave the layouts out, "
            "and use mark_sharding on the activations."
        )
    return Style(
        "outputs" if type(entry) is parallel.ColwiseParallel else "inputs", sequence_parallel=1 in dims
    )


def split_dimension(style: Style, owner: nn.Module, ndim: int) -> int | None:
    """The dimension that `style` splits in one of `owner`'s parameters."""
    if style.splits is None or ndim == 0:
        return None
    if style.splits == "experts":
        return 0
    if ndim == 1:
        return 0 if style.splits == "outputs" else None
    outputs, inputs = (0, 1) if hasattr(owner, "kernel_size") else (ndim - 2, ndim - 1)
    if _stores_inputs_first(owner):
        outputs, inputs = inputs, outputs
    return outputs if style.splits == "outputs" else inputs


def _stores_inputs_first(owner: nn.Module) -> bool:
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Embedding)
    return isinstance(owner, (nn.Embedding, nn.EmbeddingBag, conv1d)) or getattr(owner, "transposed", False)
