"""What happens to the tensors that enter and leave a parallelized module. Dynamo traces the wrappers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.distributed.tensor import Placement

from tpcompile.api.marks import shard
from tpcompile.api.specs import SPLITS, shards_from_placements
from tpcompile.errors import ShardingError
from tpcompile.runtime.annotation import Annotation, refusal, text_of
from tpcompile.runtime.boundary import MARK
from tpcompile.runtime.mesh import MeshAxis

from .containers import items_of, mapped, rebuilt

MESH_ATTRIBUTE = "_tpcompile_mesh"
Function: TypeAlias = Callable[..., Any]


class LayoutMark(NamedTuple):
    """A style's placements for one input or output, which is given each of them in turn."""

    style: str
    position: int | None
    keyword: str | None
    placements: tuple[Placement, ...]
    marks_gradient: bool = True


class OutputPlacement(NamedTuple):
    """How the model returns the tensors at a position, or with a last dimension of a width. None is any."""

    position: int | None
    width: int | None
    placement: Placement | None  # None for a plain tensor


class Activations(NamedTuple):
    """Equal for equal blocks, so that they share a class and a compiled graph."""

    axis: MeshAxis
    inputs: tuple[LayoutMark, ...] = ()
    outputs: tuple[LayoutMark, ...] = ()
    returns: tuple[OutputPlacement, ...] = ()

    def after(self, earlier: "Activations | None") -> "Activations":
        """Adds these layouts to those that an earlier call gave the same module."""
        if earlier is None:
            return self
        inputs, outputs = earlier.inputs + self.inputs, earlier.outputs + self.outputs
        return Activations(self.axis, inputs, outputs, self.returns or earlier.returns)

    def around(self, base: Any) -> Function:
        """The forward of the module class `base`, with these layouts."""
        inner, module = base.forward, base.__name__
        inputs = [_input_marker(layout, self.axis, module) for layout in self.inputs]
        outputs = [_output_marker(layout, self.axis, module) for layout in self.outputs]
        wrap_output = _output_wrapper(self.returns, self.axis) if self.returns else None

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                for mark in inputs:
                    args, kwargs = mark(args, kwargs)
            output = inner(self, *args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                for mark in outputs:
                    mark(output)
            return output if wrap_output is None else wrap_output(output, getattr(self, MESH_ATTRIBUTE))

        return forward


def _input_marker(layout: LayoutMark, axis: MeshAxis, module: str) -> Function:
    position, keyword = layout.position, layout.keyword
    mark = _marker(layout, axis, f"input {keyword or position!r} of {module}")

    def marked(x: Any) -> Any:
        # On a view, the layouts hold in this module and not for the caller's other uses, such as a residual.
        x = x.view_as(x) if isinstance(x, torch.Tensor) else x
        mark(x)
        return x

    def mark_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if position is not None and position < len(args):
            return (*args[:position], marked(args[position]), *args[position + 1 :]), kwargs
        if keyword in kwargs:
            return args, {**kwargs, keyword: marked(kwargs[keyword])}
        return args, kwargs

    return mark_input


def _output_marker(layout: LayoutMark, axis: MeshAxis, module: str) -> Function:
    position, mark = layout.position or 0, _marker(layout, axis, f"output {layout.position} of {module}")

    def mark_output(output: Any) -> None:
        items = items_of(output)
        outputs = [output] if items is None else list(items.values())
        if position < len(outputs):
            mark(outputs[position])

    return mark_output


def _marker(layout: LayoutMark, axis: MeshAxis, place: str) -> Function:
    """Only the first sharded placement marks the gradient. A replicated one would be summed at each use."""
    splits = [i for i, placement in enumerate(layout.placements) if isinstance(placement, SPLITS)]
    followed = splits[0] if splits and layout.marks_gradient else None

    @torch.compiler.assume_constant_result
    def describe(ndim: int | None) -> tuple[tuple[str, ...], str | None]:
        try:
            if ndim is None:
                raise ShardingError("It is not a tensor. Give None as its layout.")
            return tuple(text_of(_annotation(placement, axis, ndim)) for placement in layout.placements), None
        except ShardingError as error:
            return (), refusal(ShardingError(f"{layout.style} cannot place {place}: {error}"))

    def mark(x: Any) -> None:
        if x is None:  # an optional argument
            return
        texts, problem = describe(x.ndim if isinstance(x, torch.Tensor) else None)
        if problem is not None:
            MARK(torch.empty(0), problem)
        for i, text in enumerate(texts):
            with torch.set_grad_enabled(i == followed and torch.is_grad_enabled()):
                MARK(x, text)

    return mark


def _annotation(placement: Placement, axis: MeshAxis, ndim: int) -> Annotation:
    if placement.is_partial():
        return Annotation((axis,), partial=(0,))
    return Annotation((axis,), shards_from_placements([placement], (axis,), ndim))


def _output_wrapper(returns: tuple[OutputPlacement, ...], axis: MeshAxis) -> Function:
    positions, widths = [returned.position for returned in returns], [returned.width for returned in returns]

    @torch.compiler.assume_constant_result
    def spec_of(number: int, ndim: int) -> tuple[str | None, ...] | None:
        """None for a plain tensor. A partial sum is returned reduced."""
        returned = returns[number]
        if returned.placement is None or (returned.position is None and ndim < 2):  # such as a loss
            return None
        dim = getattr(returned.placement, "dim", None)
        return tuple(axis.name if dim in (d, d - ndim) else None for d in range(ndim))

    def wrap_output(output: Any, mesh: Any) -> Any:
        def wrapped(x: torch.Tensor, position: int) -> torch.Tensor:
            for number, width in enumerate(widths):
                fits = width is None or (x.is_floating_point() and x.ndim > 0 and x.shape[-1] == width)
                if fits and positions[number] in (None, position):
                    spec = spec_of(number, x.ndim)
                    return x if spec is None else shard(x, mesh, spec)
            return x

        if (items := items_of(output)) is None:
            return mapped(output, torch.Tensor, wrapped, 0)
        new = {key: mapped(item, torch.Tensor, wrapped, i) for i, (key, item) in enumerate(items.items())}
        return rebuilt(output, new)

    return wrap_output
