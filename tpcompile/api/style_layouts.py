"""Collects the layout arguments of a plan's styles, and checks them against the modules that they are for."""

import inspect
from collections.abc import Iterator

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate

from tpcompile.compat import own_parameters
from tpcompile.errors import ShardingError, suggestion
from tpcompile.model.activations import MESH_ATTRIBUTE, Activations, Exit, Hold
from tpcompile.runtime.mesh import MeshAxis

from .styles import Style, split_dimension


class Layouts:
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
            _input_holds(module, kind, style)
        self._styles.setdefault(module, {})[style] = kind

    def __bool__(self) -> bool:
        return any(style.places_activations for styles in self._styles.values() for style in styles)

    def bind(self, mesh: DeviceMesh) -> dict[nn.Module, Activations]:
        """What the modules' forwards must do. A model that returns DTensors is handed their mesh."""
        # A plan that scatters some sums spells its layouts out, and so means the others to stay whole.
        is_spelt_out = any(
            style.splits == "inputs" and style.sequence_parallel
            for styles in self._styles.values()
            for style in styles
        )
        found = {}
        for module, styles in self._styles.items():
            inputs, outputs = list[Hold](), list[Hold]()
            for style, kind in styles.items():
                inputs += _input_holds(module, kind, style)
                routes = ((0, (Replicate(),)),) if style.all_reduces and is_spelt_out else style.outputs
                outputs += [Hold(kind, int(slot), None, route) for slot, route in routes]
            if inputs or outputs:
                found[module] = Activations(self._axis, tuple(inputs), tuple(outputs))
        if exits := self._exits():
            found[self._model] = found.get(self._model, Activations(self._axis))._replace(exits=exits)
            line = mesh[self._axis.name] if mesh.ndim > 1 and mesh.mesh_dim_names else mesh
            setattr(self._model, MESH_ATTRIBUTE, line)
        return found

    def _exits(self) -> tuple[Exit, ...]:
        """A returned tensor is taken to come from the last layer of its width, whatever casts follow that.

        Following the tensor itself would need state, which checkpoints and separate compiles do not pass on.
        """
        if own := self._dtensors_of(self._model):
            return tuple(Exit(position, None, placement) for position, placement in own.items())
        by_width: dict[int | None, Placement | None] = {}
        for module in _children_first(self._model):
            placement, width = self._dtensors_of(module).get(0), _width_of(module)
            if width is not None:
                by_width[width] = placement
            elif placement is not None:
                by_width = {None: placement}
        if not any(by_width.values()):
            return ()
        return tuple(Exit(None, width, placement) for width, placement in reversed(by_width.items()))

    def _dtensors_of(self, module: nn.Module) -> dict[int, Placement]:
        styles = self._styles.get(module, ())
        return {int(slot): route[-1] for style in styles for slot, route in style.dtensors}


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _width_of(module: nn.Module) -> int | None:
    weight = own_parameters(module).get("weight")
    if weight is None or weight.ndim != 2:
        return None
    return weight.shape[split_dimension(Style("outputs"), module, 2)]


def _input_holds(module: nn.Module, kind: str, style: Style) -> list[Hold]:
    """A layout holds for its argument whether the caller passes that by position or by keyword."""
    if not style.inputs:
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    kinds, forward = {p.kind for p in parameters}, f"{type(module).__name__}.forward"
    holds = []
    for slot, route in style.inputs:
        if isinstance(slot, str):
            if slot not in named and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ShardingError(
                    f"{kind} has a layout for the argument {slot!r}, which {forward} lacks. "
                    f"{suggestion(slot, named)}"
                )
            holds.append(Hold(kind, positional.index(slot) if slot in positional else None, slot, route))
        elif slot < len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds:
            holds.append(Hold(kind, slot, positional[slot] if slot < len(positional) else None, route))
        else:
            raise ShardingError(
                f"{kind} has a layout for input {slot}, but {forward} takes only {tuple(positional)}. "
                "Give one layout for each of those."
            )
    # Projections share their input, as q, k and v do, and their terms of its gradient should meet first.
    return [hold._replace(holds_gradient=style.splits is None) for hold in holds]
