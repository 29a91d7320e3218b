"""Follows a sum over each token's experts back to the tokens, through two products and an activation.

With `order = argsort(ids.flatten())`, and `offsets` the running count of the experts' rows, it is usually

    rows = grouped_mm(activation(grouped_mm(x[order // K], w_in, offsets)), w_out, offsets)
    y = (rows[argsort(order)].view(T, K, H) * scores[..., None]).sum(1)

The scores may be applied at any point after the activation, and `index_add` may take the place of the sum.
Instead of sorting the rows, a model may index the weights by `ids`, and use a batched product.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tpcompile.blockwise.formula import Step, formula_text, value_number
from tpcompile.compat import aten
from tpcompile.experts.ops import Packing

from .slots import (
    Mismatch,
    Slots,
    expect,
    forms,
    has_shape,
    is_size,
    origin,
    repeats_rows,
    rows_put,
    rows_taken,
)
from .values import Value

GROUPED_PRODUCTS = ("grouped_mm", "grouped_mm_fallback")  # torch's, and transformers' stand-in
ANY_FLOAT = torch.bfloat16  # casts to 8 bits are a quantisation, and must stay
_POINTWISE = ("gelu", "silu", "relu", "mish", "softplus")  # that not every torch tags so


class Projection(NamedTuple):
    weight: Value  # [E, inputs, outputs], or with `is_by_output` [E, outputs, inputs]
    is_by_output: bool
    bias: Value | None


@dataclass
class Mixture:
    """`ids` and `scores` have an element for each slot, in any shape."""

    x: Value
    ids: Value
    scores: Value
    choices: int
    inputs: list[Projection]  # one, or the gate's and the up projection's
    output: Projection
    packing: Packing
    activation: str
    base: Value | None  # to which the sum is added


def match(total: Value) -> Mixture:
    """Raises a `Mismatch`."""
    return _Matcher().mixture(total)


class _Matcher:
    def __init__(self) -> None:
        self.slots: Slots
        self.scores: Value | None = None
        self.sorted_scores: list[Value] = []  # the indices with which they were taken
        self.masks: list[Value] = []
        self.tokens: set[tuple[Value, int]] = set()  # with the number of choices
        self.inputs: dict[Value, Projection] = {}  # by their results
        self.terms: list[tuple[Value, int, int]] = []  # such a result, with the first column and the step
        self.steps: dict[Value, Step] = {}

    def mixture(self, total: Value) -> Mixture:
        base = tokens = None
        if put := rows_put(total, accumulates=True):
            base, tokens, rows = put
            restoring = None
        else:
            rows, restoring = self._unsorted(self._summed(total))
        rows = self._unscaled(rows, is_sorted=restoring is not None or tokens is not None)
        is_masked = bool(self.masks)
        activated, output = self._projection(rows, is_first=True)
        if output.bias is None:
            activated = self._unscaled(activated, is_sorted=self.slots.permutation is not None)
        width = output.weight.shape[2 if output.is_by_output else 1]
        self._read_activation(activated, width)
        slots = self.slots
        expect(len(self.tokens) == 1, "its products read different tokens")
        ((x, choices),) = self.tokens
        expect(has_shape(total, *total.shape[:-1], x.shape[-1]), "its result is not as wide as its tokens")
        expect(output.weight.shape[1 if output.is_by_output else 2] == x.shape[1], "its rows are regrouped")
        has_scores = self.scores and is_size(math.prod(self.scores.shape), slots.count)
        expect(has_scores, "no score weighs the experts' outputs")
        expect(all(map(slots.is_permutation, self.sorted_scores)), "the scores are in another order")
        expect(all(map(slots.marks_unrouted_rows, self.masks)), "some rows are masked")
        expect(is_masked or not slots.clamps_ids, "the ids are clamped")
        expect(is_size(x.shape[0] * choices, slots.count), "not every token has its rows")
        expect(is_size(total.shape[0], x.shape[0]), "it sums other rows than a token's")
        if tokens is not None:
            expect(slots.choices_in(tokens) == choices, "the rows are added to other tokens")
        elif restoring is not None:
            is_restored = slots.is_inverse if restoring[0] == "take" else slots.is_permutation
            expect(is_restored(restoring[1]), "the rows are not put back in their order")
        else:
            expect(slots.permutation is None, "the rows are not put back in their order")
        assert self.scores is not None
        packing, inputs, formula = self._formula(width)
        return Mixture(x, slots.ids, self.scores, choices, inputs, output, packing, formula, base)

    def _summed(self, total: Value) -> Value:
        """The rows of `[T, K, H]` that are summed over K."""
        if total.name == "bmm" and is_size(total.shape[1], 1):
            self.scores = total.first
            return total.arguments["mat2"]
        is_over_choices = total.name == "sum" and total.arguments.get("dim") in ([1], [-2])
        expect(is_over_choices and len(total.first.shape) == 3, "")
        return total.first

    def _unsorted(self, rows: Value) -> tuple[Value, tuple[str, Value] | None]:
        """The rows before they were put back in the tokens' order, and how they were."""
        rows = self._unscaled(rows, is_sorted=False)
        if (taken := rows_taken(rows)) and len(taken[0].shape) == 2:
            return taken[0], ("take", taken[1])
        if (put := rows_put(rows, accumulates=False)) and has_shape(rows, *put[2].shape):
            return put[2], ("put", put[1])
        return rows, None

    def _rows(self, value: Value) -> Value:
        """The same rows, before any reshape, cast or mask."""
        expect(value.shape, "its activation reads another tensor")
        width = value.shape[-1]
        while True:
            value = [x for x in forms(value, ANY_FLOAT) if any(is_size(n, width) for n in x.shape[-2:])][-1]
            given = value.arguments
            if value.name == "masked_fill" and given["value"] == 0:
                mask, value = given["mask"], value.first
            elif value.name == "where" and _is_zero(given["self"]):
                mask, value = given["condition"], given["other"]
            else:
                return value
            self.masks.append(mask)

    def _unscaled(self, rows: Value, is_sorted: bool) -> Value:
        rows = self._rows(rows)
        factors = [x for x in rows.arguments.values() if isinstance(x, Value)] if rows.name == "mul" else []
        if self.scores is not None or len(factors) != 2:
            return rows
        for scores, other in (factors, factors[::-1]):
            if has_shape(scores, *rows.shape[:-1], 1) and has_shape(other, *rows.shape):
                self.scores = scores
                if is_sorted:
                    taken = rows_taken(origin(scores, ANY_FLOAT))
                    expect(taken, "the scores are in another order")
                    assert taken is not None
                    self.scores = taken[0]
                    self.sorted_scores.append(taken[1])
                return self._rows(other)
        return rows

    def _projection(self, result: Value, is_first: bool = False) -> tuple[Value, Projection]:
        """The rows that it reads, and its weights."""
        bias = None
        if (
            result.name == "add"
            and result.arguments["alpha"] == 1
            and isinstance(result.arguments["other"], Value)
        ):
            for product, addend in _both_ways(result.first, result.arguments["other"]):
                if has_shape(addend, *result.shape) and (bias := rows_taken(origin(addend, ANY_FLOAT))):
                    result = self._rows(product)
                    break
        rows, weight, is_by_output = self._product(result, is_first)
        if bias:
            is_a_bias = has_shape(bias[0], weight.shape[0], weight.shape[1 if is_by_output else 2])
            expect(
                is_a_bias and self.slots.is_ids_by_row(bias[1], may_clamp=True), "a bias is not its expert's"
            )
        return rows, Projection(weight, is_by_output, bias[0] if bias else None)

    def _product(self, result: Value, is_first: bool) -> tuple[Value, Value, bool]:
        operands = list(result.arguments.values())
        if result.name in GROUPED_PRODUCTS:
            rows, weight, offsets, *others = operands
            is_plain = len(rows.shape) == 2 and len(weight.shape) == 3 and not any(others)
            expect(is_plain, "its grouped product has a bias or another dtype, or groups no rows")
            if is_first:
                self.slots = Slots.sorted_by(self._permutation_behind(rows), weight.shape[0])
            expect(self.slots.are_offsets(offsets), "its offsets do not count each expert's rows")
            return rows, weight, False
        expect(result.name == "bmm", "" if is_first else f"{result.name or 'an input'} enters its activation")
        for is_by_output, (weights, rows) in zip((True, False), _both_ways(*operands[:2]), strict=True):
            taken = rows_taken(next(x for x in reversed([*forms(weights, ANY_FLOAT)]) if len(x.shape) == 3))
            if taken and has_shape(weights, weights.shape[0], *taken[0].shape[1:]):
                expect(is_size(rows.shape[2 if is_by_output else 1], 1), "")
                if is_first:
                    self.slots = Slots(taken[1], None, taken[0].shape[0])
                expect(self.slots.permutation is None and self.slots.is_ids_by_row(taken[1]), "")
                return (
                    next((x for x in forms(rows, ANY_FLOAT) if len(x.shape) == 2), rows),
                    taken[0],
                    is_by_output,
                )
        raise Mismatch("")

    def _permutation_behind(self, rows: Value) -> Value:
        """That with which the first product on the way back takes its tokens."""
        stack, seen = [rows], {rows}
        while stack and len(seen) < 200:
            value = origin(stack.pop(), ANY_FLOAT)
            if value.name in GROUPED_PRODUCTS:
                masks, taken = list(self.masks), rows_taken(self._rows(value.first))
                self.masks = masks
                expect(taken, "its tokens are changed after they are sorted")
                assert taken is not None
                indices = origin(taken[1])
                return indices.first if indices.name in ("floor_divide", "div") else indices
            operands = [x for x in value.arguments.values() if isinstance(x, Value) and x not in seen]
            seen.update(operands)
            stack += (x for x in reversed(operands) if len(x.shape) == 2 and x.fake.is_floating_point())
        raise Mismatch("it has one grouped product, and not two")

    def _read_activation(self, value: Value, width: int) -> Any:
        """Adds the steps of the formula. Returns the term or the step that is `value`."""
        value = self._rows(value)
        if value in self.steps:
            return value
        expect(
            has_shape(value, self.slots.count, width) or value.name == "bmm",
            "its activation is not pointwise",
        )
        is_pointwise = value.op is not None and (
            torch.Tag.pointwise in value.op.tags or value.name in _POINTWISE
        )
        if is_pointwise and not self._adds_a_bias(value):
            expect(
                torch.Tag.nondeterministic_seeded not in value.op.tags, "its activation draws random values"
            )
            arguments = {name: self._argument(x, width) for name, x in value.arguments.items()}
            self.steps[value] = Step(_functional_name(value), [], arguments)
            return value
        source, start, step = _columns(value)
        source = self._rows(source)
        if source not in self.inputs:
            rows, self.inputs[source] = self._projection(source)
            self.tokens.add(self._tokens(rows))
        if (term := (source, start, step)) not in self.terms:
            self.terms.append(term)
        return term

    def _adds_a_bias(self, value: Value) -> bool:
        operands = [x for x in value.arguments.values() if isinstance(x, Value)]
        return value.name == "add" and any(rows_taken(origin(x, ANY_FLOAT)) for x in operands)

    def _argument(self, x: Any, width: int) -> Any:
        if isinstance(x, Value):
            return self._read_activation(x, width)
        expect(isinstance(x, bool | int | float | str | None), "its activation has a number that may change")
        return x

    def _tokens(self, rows: Value) -> tuple[Value, int]:
        rows, choices = self._rows(rows), 1
        if self.slots.permutation is not None:
            taken = rows_taken(rows)
            found = taken and len(taken[0].shape) == 2 and self.slots.choices_in(taken[1])
            expect(found, "its tokens are changed after they are sorted")
            assert taken and found
            rows, choices = taken[0], found
        if choices == 1 and (repeated := repeats_rows(origin(rows))):
            rows, choices = repeated
            expect(isinstance(choices, int), "its number of choices may change")
            rows = next((x for x in forms(rows) if len(x.shape) == 2), rows)
        expect(len(rows.shape) == 2, "its tokens are not a matrix")
        return rows, choices

    def _formula(self, width: int) -> tuple[Packing, list[Projection], str]:
        terms = sorted(self.terms, key=operator.itemgetter(1))
        inputs = [self.inputs[source] for source in dict.fromkeys(term[0] for term in terms)]
        widths = [each.weight.shape[1 if each.is_by_output else 2] for each in inputs]
        packings: dict[Any, Packing] = {
            ((width,), (0, 1)): "plain",
            ((2 * width,), (0, 1), (width, 1)): "halves",
            ((2 * width,), (0, 2), (1, 2)): "interleaved",
            ((width, width), (0, 1), (0, 1)): "halves",
        }
        packing = packings.get((tuple(widths), *(term[1:] for term in terms)))
        expect(packing, "its activation reads other columns than a gate's and an up projection's")
        expect(len({each.bias is None for each in inputs}) == 1, "only one of its gate and up has a bias")
        assert packing is not None
        numbers = {value: value_number(i) for i, value in enumerate([*terms, *self.steps])}
        steps = [
            Step(
                op, [], {name: numbers[x] if isinstance(x, Value | tuple) else x for name, x in given.items()}
            )
            for op, _, given in self.steps.values()
        ]
        return packing, inputs, formula_text([_by_position(step) for step in steps])


def _both_ways(a: Value, b: Value) -> list[tuple[Value, Value]]:
    return [(a, b), (b, a)]


def _is_zero(value: Any) -> bool:
    given = origin(value).arguments if isinstance(value, Value) else {"s": value}
    return given.get("s", given.get("fill_value")) == 0


def _columns(value: Value) -> tuple[Value, int, int]:
    """The tensor of which `value` is some columns, the first of them, and their step."""
    given = value.arguments
    if given.get("dim") in (1, -1) and len(value.first.shape) == 2:
        columns = value.first.shape[1]
        if value.name == "slice":
            start, _, step = slice(given["start"], given["end"], given["step"]).indices(columns)
            return value.first, start, step
        if value.name == "split":
            return value.first, value.number * given["split_size"], 1
        if value.name == "split_with_sizes":
            return value.first, sum(given["split_sizes"][: value.number]), 1
    return value, 0, 1


def _functional_name(value: Value) -> str:
    overload = value.op.__name__.partition(".")[2]
    is_known = value.op.namespace == "aten" and hasattr(getattr(aten, value.name, None), overload)
    expect(is_known, f"its activation calls {value.op}")
    return f"{value.name}.{overload}"


def _by_position(step: Step) -> Step:
    """An op's `self` cannot be passed by name."""
    first, *others = step.kwargs.items()
    return Step(step.op, [first[1]], dict(others))
