"""Named styles, as Hugging Face and `torch.distributed.tensor.parallel` spell them.

A style says how parameters are stored, and its layout arguments where a module's inputs and outputs live.
"""

import sys
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import nn
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, parallel

from tpcompile.errors import ShardingError, brief, suggestion

from .specs import SPLITS

# For some positions or keywords, the placements that the tensor there passes through.
Routes: TypeAlias = tuple[tuple[int | str, tuple[Placement, ...]], ...]


class Style(NamedTuple):
    splits: Literal["outputs", "inputs", "experts"] | None = None
    stores_parameters: bool = True
    sequence_parallel: bool = False
    inputs: Routes = ()
    outputs: Routes = ()
    dtensors: Routes = ()  # the outputs that `use_local_output=False` asks for as DTensors
    all_reduces: bool = False  # by default or on purpose: a RowwiseParallel does not tell which

    @property
    def places_activations(self) -> bool:
        return bool(self.inputs or self.outputs or self.dtensors)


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
# These tell Hugging Face where to put a collective, which the compiler works out for itself.
_COLLECTIVE_HINTS = (
    "all_reduce",
    "gather",
    "local",
    "local_params",
    "moe_tp_experts",
    "moe_identity_expert",
    "ep_dispatch_experts",
)
_STYLES = {
    **dict.fromkeys([*_COLWISE, "embedding_colwise"], Style("outputs")),
    **dict.fromkeys([*_ROWWISE, "embedding_rowwise"], Style("inputs")),
    **dict.fromkeys(_REPLICATED, Style()),
    "grouped_gemm": Style("experts"),
    "sequence_parallel": Style(sequence_parallel=True),
    **dict.fromkeys(_COLLECTIVE_HINTS, Style(stores_parameters=False)),
}
_TOKEN_SPLITS = (Shard(0), Shard(1))


def is_style(entry: Any) -> bool:
    return isinstance(entry, str | parallel.ParallelStyle)


def parse_style(entry: str | parallel.ParallelStyle) -> Style:
    if isinstance(entry, str):
        name = "".join(entry.split()).lower()
        if name not in _STYLES:
            is_spec = name.startswith(("(", "["))
            mend = "Write a spec as a list, such as [tp, null] in YAML, and not as a string."
            raise ShardingError(
                f"There is no style {brief(entry)}. {mend if is_spec else suggestion(name, _STYLES)}"
            )
        return _STYLES[name]
    if type(entry) not in _READERS:
        raise ShardingError(
            f"The style {type(entry).__name__} is not supported, since only its own code knows what it does. "
            f"Use 'replicate', a spec, or one of {', '.join(kind.__name__ for kind in _READERS)}."
        )
    try:
        return _READERS[type(entry)](entry)
    except ShardingError as error:
        raise ShardingError(f"{type(entry).__name__} {error}") from None


def _projection(entry: Any) -> Style:
    """The default layouts are where the weight puts the activations anyway, and so leave them free."""
    is_colwise = type(entry) is parallel.ColwiseParallel
    usual = (Replicate(), Shard(-1)) if is_colwise else (Shard(-1), Replicate())
    (before,), (after,) = entry.input_layouts, entry.output_layouts
    return Style(
        "outputs" if is_colwise else "inputs",
        sequence_parallel=(before if is_colwise else after) in _TOKEN_SPLITS,
        inputs=() if before == usual[0] else _routes([0], [before]),
        outputs=() if after == usual[1] else _routes([0], [after]),
        dtensors=() if entry.use_local_output else _routes([0], [after]),
        all_reduces=not is_colwise and after == usual[1],
    )


def _sequence(entry: Any) -> Style:
    routes = _routes([0], entry.sequence_sharding)
    return Style(sequence_parallel=entry.sequence_sharding[0] in _TOKEN_SPLITS, inputs=routes, outputs=routes)


def _prepared_inputs(entry: Any) -> Style:
    given, desired = entry.input_layouts or (), entry.desired_input_layouts or ()
    tables = entry.input_kwarg_layouts, entry.desired_input_kwarg_layouts
    keywords = list(tables[0] | tables[1])
    by_position = _routes(range(len(desired)), given or [None] * len(desired), desired)
    by_keyword = _routes(keywords, *(map(table.get, keywords) for table in tables))
    return Style(stores_parameters=False, inputs=by_position + by_keyword)


def _prepared_outputs(entry: Any) -> Style:
    routes = _routes(range(len(entry.output_layouts)), entry.output_layouts, entry.desired_output_layouts)
    return Style(stores_parameters=False, outputs=routes, dtensors=() if entry.use_local_output else routes)


def _prepared_both(entry: Any) -> Style:
    inputs = _prepared_inputs(entry.prepare_module_input).inputs
    return _prepared_outputs(entry.prepare_module_output)._replace(inputs=inputs)


_READERS: dict[type, Any] = {
    parallel.ColwiseParallel: _projection,
    parallel.RowwiseParallel: _projection,
    parallel.SequenceParallel: _sequence,
    parallel.PrepareModuleInput: _prepared_inputs,
    parallel.PrepareModuleOutput: _prepared_outputs,
    parallel.PrepareModuleInputOutput: _prepared_both,
}


def _routes(slots: Iterable[int | str], *stages: Iterable[Any]) -> Routes:
    routes = (
        (slot, tuple(dict.fromkeys(_checked(layout) for layout in layouts if layout is not None)))
        for slot, *layouts in zip(slots, *stages, strict=True)
    )
    return tuple(route for route in routes if route[1])


def _checked(layout: Any) -> Placement:
    if isinstance(layout, (*SPLITS, Replicate)) or (type(layout) is Partial and layout.reduce_op == "sum"):
        return layout
    raise ShardingError(
        f"has the layout {layout!r}, which is not supported. Give one Shard(dim), Replicate() or Partial()."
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
