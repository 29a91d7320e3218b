"""Applies a plan's styles to modules: which dimension each shards, and where its layout arguments go."""

import inspect
from collections.abc import Iterator

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate

from tpcompile.compat import own_parameters
from tpcompile.errors import ShardingError, suggestion
from tpcompile.model.activations import MESH_ATTRIBUTE, Activations, LayoutMark, OutputPlacement
from tpcompile.model.integration import INTEGRATIONS
from tpcompile.runtime.mesh import MeshAxis

from .styles import Style


def split_dimension(style: Style, owner: nn.Module, ndim: int) -> int | None:
    """The dimension that `style` shards in one of `owner`'s parameters."""
    if style.splits is None or ndim == 0:
        return None
    if ndim == 1:
        return 0 if style.splits == "outputs" else None
    outputs, inputs = (0, 1) if hasattr(owner, "kernel_size") else (ndim - 2, ndim - 1)
    is_transposed = isinstance(owner, nn.Embedding | nn.EmbeddingBag) or getattr(owner, "transposed", False)
    if is_transposed or any(each.stores_inputs_first(owner) for each in INTEGRATIONS.values()):
        outputs, inputs = inputs, outputs
    return outputs if style.splits == "outputs" else inputs


class StyleLayouts:
    def __init__(self, model: nn.Module, axis: MeshAxis) -> None:
        self._model, self._axis = model, axis
        self._styles: dict[nn.Module, dict[Style, str]] = {}

    def add(self, module: nn.Module, kind: str, style: Style) -> None:
        """`kind` is the name of the style's class."""
        if style.places_activations:
            if type(module).forward is nn.Module.forward or "forward" in vars(module):
                raise ShardingError(
                    f"{kind} has layouts for a {type(module).__name__} that does not run its class's "
                    "forward. Name the modules inside it, or replace its forward only after parallelize."
                )
            _input_marks(module, kind, style)
        self._styles.setdefault(module, {})[style] = kind

    def __bool__(self) -> bool:
        return any(style.places_activations for styles in self._styles.values() for style in styles)

    def bind(self, mesh: DeviceMesh) -> dict[nn.Module, Activations]:
        """What the modules' forwards must do. A model that returns DTensors is handed their mesh."""
        # If one row-parallel layer reduce-scatters, the plan's author has chosen the layouts. So the layers
        # that keep the default are meant to all-reduce.
        is_explicit = any(
            style.splits == "inputs" and style.sequence_parallel
            for styles in self._styles.values()
            for style in styles
        )
        found = {}
        for module, styles in self._styles.items():
            inputs, outputs = list[LayoutMark](), list[LayoutMark]()
            for style, kind in styles.items():
                inputs += _input_marks(module, kind, style)
                slots = ((0, (Replicate(),)),) if style.all_reduces and is_explicit else style.outputs
                outputs += [LayoutMark(kind, int(slot), None, placements) for slot, placements in slots]
            if inputs or outputs:
                found[module] = Activations(self._axis, tuple(inputs), tuple(outputs))
        if returns := self._returns():
            found[self._model] = found.get(self._model, Activations(self._axis))._replace(returns=returns)
            submesh = mesh[self._axis.name] if mesh.ndim > 1 and mesh.mesh_dim_names else mesh
            setattr(self._model, MESH_ATTRIBUTE, submesh)
        return found

    def _returns(self) -> tuple[OutputPlacement, ...]:
        """Which of the model's outputs are DTensors, because a layer has `use_local_output=False`.

        An output is taken to come from the last layer whose width is the size of its last dimension.
        Following the tensor itself would need state, which checkpoints and separate compiles do not pass on.
        """
        if own := self._dtensors_of(self._model):
            return tuple(OutputPlacement(position, None, placement) for position, placement in own.items())
        by_width: dict[int | None, Placement | None] = {}
        for module in _children_first(self._model):
            placement, width = self._dtensors_of(module).get(0), _width_of(module)
            if width is not None:
                by_width[width] = placement
            elif placement is not None:
                by_width = {None: placement}
        if not any(by_width.values()):
            return ()
        return tuple(OutputPlacement(None, width, by_width[width]) for width in reversed(by_width))

    def _dtensors_of(self, module: nn.Module) -> dict[int, Placement]:
        styles = self._styles.get(module, ())
        return {int(slot): placements[-1] for style in styles for slot, placements in style.dtensors}


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _width_of(module: nn.Module) -> int | None:
    weight = own_parameters(module).get("weight")
    if weight is None or weight.ndim != 2:
        return None
    return weight.shape[split_dimension(Style("outputs"), module, 2)]


def _input_marks(module: nn.Module, kind: str, style: Style) -> list[LayoutMark]:
    """A layout holds for its argument whether the caller passes that by position or by keyword."""
    if not style.inputs:
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    kinds, forward = {p.kind for p in parameters}, f"{type(module).__name__}.forward"
    marks = []
    keyword: str | None
    for slot, placements in style.inputs:
        if isinstance(slot, str):
            if slot not in named and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ShardingError(
                    f"{kind} has a layout for the argument {slot!r}, which {forward} lacks. "
                    f"{suggestion(slot, named)}"
                )
            position, keyword = positional.index(slot) if slot in positional else None, slot
        elif slot < len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds:
            position, keyword = slot, positional[slot] if slot < len(positional) else None
        else:
            raise ShardingError(
                f"{kind} has a layout for input {slot}, but {forward} takes only {tuple(positional)}. "
                "Give one layout for each of those."
            )
        # Projections share an input, as q, k and v do. Unmarked, their partial gradients take one all-reduce.
        marks.append(LayoutMark(kind, position, keyword, placements, marks_gradient=style.splits is None))
    return marks
