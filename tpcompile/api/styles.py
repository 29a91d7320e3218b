"""Named styles, and those of `torch.distributed.tensor.parallel`.

A style says how parameters are stored, and its layout arguments where a module's inputs and outputs live.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from torch.distributed.tensor import Partial, Placement, Replicate, Shard, parallel

from tpcompile.errors import ShardingError, brief, suggestion

from .specs import SPLITS

# Pairs of an argument's or output's position or keyword, and the placements that it is given in turn.
SlotPlacements: TypeAlias = tuple[tuple[int | str, tuple[Placement, ...]], ...]


class Style(NamedTuple):
    splits: Literal["outputs", "inputs", "experts"] | None = None
    stores_parameters: bool = True
    sequence_parallel: bool = False
    inputs: SlotPlacements = ()
    outputs: SlotPlacements = ()
    dtensors: SlotPlacements = ()  # the outputs that `use_local_output=False` asks for as DTensors
    all_reduces: bool = False  # a RowwiseParallel with replicated outputs, which is also its default

    @property
    def places_activations(self) -> bool:
        return bool(self.inputs or self.outputs or self.dtensors)


# Integrations add their libraries' names.
STYLES = {
    "colwise": Style("outputs"),
    "rowwise": Style("inputs"),
    "replicate": Style(),
    "sequence_parallel": Style(sequence_parallel=True),
}
_TOKEN_SPLITS = (Shard(0), Shard(1))


def is_style(entry: Any) -> bool:
    return isinstance(entry, str | parallel.ParallelStyle)


def parse_style(entry: str | parallel.ParallelStyle) -> Style:
    if isinstance(entry, str):
        name = "".join(entry.split()).lower()
        if name not in STYLES:
            is_spec = name.startswith(("(", "["))
            fix = "Write a spec as a list, such as [tp, null] in YAML, and not as a string."
            raise ShardingError(
                f"There is no style {brief(entry)}. {fix if is_spec else suggestion(name, STYLES)}"
            )
        return STYLES[name]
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
    """The default layouts are where the weight puts the activations anyway, so they add no mark."""
    is_colwise = type(entry) is parallel.ColwiseParallel
    usual = (Replicate(), Shard(-1)) if is_colwise else (Shard(-1), Replicate())
    (before,), (after,) = entry.input_layouts, entry.output_layouts
    return Style(
        "outputs" if is_colwise else "inputs",
        sequence_parallel=(before if is_colwise else after) in _TOKEN_SPLITS,
        inputs=() if before == usual[0] else _by_slot([0], [before]),
        outputs=() if after == usual[1] else _by_slot([0], [after]),
        dtensors=() if entry.use_local_output else _by_slot([0], [after]),
        all_reduces=not is_colwise and after == usual[1],
    )


def _sequence(entry: Any) -> Style:
    slots = _by_slot([0], entry.sequence_sharding)
    return Style(sequence_parallel=entry.sequence_sharding[0] in _TOKEN_SPLITS, inputs=slots, outputs=slots)


def _prepared_inputs(entry: Any) -> Style:
    given, desired = entry.input_layouts or (), entry.desired_input_layouts or ()
    tables = entry.input_kwarg_layouts, entry.desired_input_kwarg_layouts
    keywords = list(tables[0] | tables[1])
    by_position = _by_slot(range(len(desired)), given or [None] * len(desired), desired)
    by_keyword = _by_slot(keywords, *(map(table.get, keywords) for table in tables))
    return Style(stores_parameters=False, inputs=by_position + by_keyword)


def _prepared_outputs(entry: Any) -> Style:
    slots = _by_slot(range(len(entry.output_layouts)), entry.output_layouts, entry.desired_output_layouts)
    return Style(stores_parameters=False, outputs=slots, dtensors=() if entry.use_local_output else slots)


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


def _by_slot(slots: Iterable[int | str], *stages: Iterable[Any]) -> SlotPlacements:
    pairs = (
        (slot, tuple(dict.fromkeys(_checked(layout) for layout in layouts if layout is not None)))
        for slot, *layouts in zip(slots, *stages, strict=True)
    )
    return tuple((slot, placements) for slot, placements in pairs if placements)


def _checked(layout: Any) -> Placement:
    if isinstance(layout, (*SPLITS, Replicate)) or (type(layout) is Partial and layout.reduce_op == "sum"):
        return layout
    raise ShardingError(
        f"has the layout {layout!r}, which is not supported. Give one Shard(dim), Replicate() or Partial()."
    )
