"""Reads a mask as a formula on tensors that are linear in the length, so that no rank has to build it."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import fx

from tpcompile.blockwise.formula import Step, formula_text, value_number
from tpcompile.compat import OpOverload, aten, on_fake_tensors

from ..fusion.masks import ScoreMask
from ..fusion.matching import RESHAPES, same, same_sizes, shape
from ..ir.ops import CAST
from ..ir.program import arg, is_tensor, value_of
from ..ir.recorder import Recorder

_COPIES = (aten.expand.default, aten.clone.default, aten.alias.default)
Places = tuple[int | None, ...]  # for each dimension of a tensor, its place among the scores' four


class MaskFormula(NamedTuple):
    terms: list[fx.Node]
    text: str


def formula_of(mask: ScoreMask, keys: Any, recorder: Recorder, before: fx.Node) -> MaskFormula:
    """All of `mask` except its band. The terms are made just before `before`."""
    if not mask.nodes:
        return MaskFormula([], "[]")

    def additive(*values: torch.Tensor) -> torch.Tensor:
        x = mask.as_tensor(keys, *values)
        return x if x.is_floating_point() else torch.where(x, 0.0, mask.fill)

    reader = _Reader(recorder, before)
    reader.read(recorder.insert(before, additive, *mask.nodes), (0, 1, 2, 3))
    numbers = {x: value_number(i) for i, x in enumerate([*reader.terms, *reader.steps])}
    steps = [Step(op, *fx.map_arg((args, kwargs), numbers.get)) for op, args, kwargs in reader.steps.values()]
    return MaskFormula(reader.terms, formula_text(steps))


class _Reader:
    """Goes back from the mask through pointwise ops, while a value varies with both query and key."""

    def __init__(self, recorder: Recorder, before: fx.Node) -> None:
        self._recorder, self._before = recorder, before
        self._read: dict[tuple[fx.Node, Places], fx.Node] = {}
        self._names = fx.Graph()  # has a node to stand for each step
        self.terms: list[fx.Node] = []
        self.steps: dict[fx.Node, tuple[str, Any, Any]] = {}

    def read(self, node: fx.Node, places: Places) -> fx.Node:
        if (node, places) not in self._read:
            self._read[node, places] = self._step(node, places) or self._term(node, places)
        return self._read[node, places]

    def _step(self, node: fx.Node, places: Places) -> fx.Node | None:
        """None where the value is small, or cannot be taken apart, as a mask that the user passes in."""
        varying = {place for place, size in zip(places, shape(node), strict=True) if not same(size, 1)}
        if not {2, 3} <= varying or not isinstance(op := node.target, OpOverload):
            return None

        def operand(x: fx.Node) -> fx.Node:
            return self.read(x, places[len(places) - len(shape(x)) :])

        def argument(x: fx.Node) -> fx.Node:
            if is_tensor(x) and shape(x):
                return operand(x)
            # With the four dimensions of a term, a scalar would decide the type of the result.
            scalar = operand(x) if is_tensor(x) else self._number(x, _number_type(x, node))
            return self._add("squeeze.default", (scalar,), {})

        if op in _COPIES:
            return operand(arg(node, 0))
        if op in RESHAPES:
            inner = _places_before(node, places)
            return None if inner is None else self.read(arg(node, 0), inner)
        if op is aten.full.default:
            return self._number(arg(node, 1), value_of(node).dtype)
        if op is CAST:
            return self._add("_to_copy.default", (operand(arg(node, 0)),), {"dtype": arg(node, 1)})
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace != aten.name or torch.Tag.pointwise not in op.tags or is_random:
            return None
        has_numbers = not all(map(is_tensor, node.all_input_nodes))
        if has_numbers and not self._takes_numbers_as_tensors(node, op):
            return None
        name = op.overloadpacket.__name__ if has_numbers else op.__name__
        return self._add(name, *fx.map_arg((node.args, node.kwargs), argument))

    def _takes_numbers_as_tensors(self, node: fx.Node, op: OpOverload) -> bool:
        """A dynamic number becomes a term, so another overload has to give the same result."""
        like = value_of(node)

        def value(x: fx.Node) -> torch.Tensor:
            return value_of(x) if is_tensor(x) else like.new_empty((), dtype=_number_type(x, node))

        with on_fake_tensors(self._recorder.fake_mode), contextlib.suppress(RuntimeError):
            result = op.overloadpacket(*fx.map_arg(node.args, value), **fx.map_arg(node.kwargs, value))
            return bool(result.dtype == like.dtype)
        return False

    def _add(self, op: str, args: Any, kwargs: Any) -> fx.Node:
        self.steps[name := self._names.placeholder("step")] = op, args, kwargs
        return name

    def _term(self, node: fx.Node, places: Places) -> fx.Node:
        sizes = dict(zip(places, shape(node), strict=True))
        return self._record(lambda x: x.reshape([sizes.get(place, 1) for place in range(4)]), node)

    def _number(self, number: Any, dtype: torch.dtype) -> fx.Node:
        device = value_of(arg(self._before, 0)).device
        return self._record(lambda x: torch.full((1, 1, 1, 1), x, dtype=dtype, device=device), number)

    def _record(self, function: Any, operand: Any) -> fx.Node:
        if (term := self._recorder.insert(self._before, function, operand)) not in self.terms:
            self.terms.append(term)
        return term


def _number_type(number: fx.Node, user: fx.Node) -> torch.dtype:
    """That of a scalar tensor which counts in `user` as the number does."""
    if not isinstance(value_of(number), float | torch.SymFloat):
        return torch.int64
    has_floats = any(value_of(x).is_floating_point() for x in user.all_input_nodes if is_tensor(x))
    return torch.float64 if has_floats else torch.get_default_dtype()


def _places_before(reshape: fx.Node, places: Places) -> Places | None:
    """Those of its operand, if it only adds or removes dimensions of size 1."""
    kept = [(place, size) for place, size in zip(places, shape(reshape), strict=True) if not same(size, 1)]
    sizes, queue = shape(arg(reshape, 0)), iter(kept)
    if not same_sizes([size for size in sizes if not same(size, 1)], [size for _, size in kept]):
        return None
    return tuple(None if same(size, 1) else next(queue)[0] for size in sizes)
