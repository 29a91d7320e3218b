"""Recognises the index arithmetic with which a model sorts its tokens by expert, and puts them back."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .values import Value

_RESHAPES = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "clone", "lift_fresh_copy")
_CASTS = ("to_copy", "convert_element_type")


class Mismatch(Exception):
    """The dataflow is not that of a mixture of experts. The message says how."""


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def has_shape(value: Value, *shape: Any) -> bool:
    return len(value.shape) == len(shape) and statically_known_true(sym_eq(value.shape, shape))


def is_size(size: Any, other: Any) -> bool:
    """Adds no guard."""
    return statically_known_true(size == other)


def _numel(value: Value) -> Any:
    return math.prod(value.shape)


def _only_reshapes(value: Value) -> bool:
    """Whether its op keeps the elements in their order."""
    if value.name in ("expand", "slice"):
        return statically_known_true(_numel(value) == _numel(value.first))
    if value.name == "permute":
        dims = [dim % len(value.shape) for dim in value.arguments["dims"]]
        moved = [dim for dim in dims if not statically_known_true(value.first.shape[dim] == 1)]
        return moved == sorted(moved)
    if value.name == "detach":  # which is how the result of a factory, such as `arange`, comes back
        return not value.fake.is_floating_point() or value.first.node is None
    return value.name in _RESHAPES and value.fake.dtype == value.first.fake.dtype


def _keeps_values(cast: Value, narrowest: torch.dtype) -> bool:
    """Floats may be rounded as far as the products round them. Indices may become floats, to be counted."""
    before, after = cast.first.fake, cast.fake
    if before.device != after.device or after.dtype.is_complex:
        return False
    if before.is_floating_point():
        return after.is_floating_point() and after.dtype.itemsize >= narrowest.itemsize
    return after.dtype.itemsize >= 4 and before.dtype != torch.bool  # booleans add otherwise


def _overwrites_all(copy: Value) -> bool:
    source = copy.arguments["src"]
    return has_shape(source, *copy.shape) and source.fake.dtype == copy.fake.dtype


def forms(value: Value, narrowest: torch.dtype = torch.float32) -> Iterator[Value]:
    """`value`, and all that it is a reshape or a cast of."""
    while True:
        yield value
        if same := value.is_only_another:
            value = same
        elif value.name == "copy" and _overwrites_all(value):
            value = value.arguments["src"]
        elif _only_reshapes(value) or (value.name in _CASTS and _keeps_values(value, narrowest)):
            value = value.first
        else:
            return


def origin(value: Value, narrowest: torch.dtype = torch.float32) -> Value:
    *_, last = forms(value, narrowest)
    return last


def rows_taken(value: Value) -> tuple[Value, Value] | None:
    """The tensor and the vector of indices, if `value` is `tensor[indices]`."""
    given = value.arguments
    if value.name in ("index", "unsafe_index") and len(given["indices"]) == 1:
        (indices,) = given["indices"]
        is_integer = indices.fake.dtype in (torch.int32, torch.int64)
        return (value.first, indices) if is_integer else None
    if value.name == "index_select" and given["dim"] == 0:
        return value.first, given["index"]
    if (
        value.name == "gather"
        and given["dim"] == 0
        and has_shape(value, value.shape[0], *value.first.shape[1:])
    ):
        return (value.first, indices) if (indices := one_for_each_row(given["index"])) else None
    return None


def one_for_each_row(indices: Value) -> Value | None:
    """The vector of which `indices` is the broadcast along the rows."""
    if len(indices.shape) == 1:
        return indices
    spread = next((x for x in forms(indices) if x.name == "expand" and has_shape(x, *indices.shape)), None)
    return spread.first if spread and has_shape(spread.first, indices.shape[0], 1) else None


def rows_put(value: Value, accumulates: bool) -> tuple[Value, Value, Value] | None:
    """The base, the vector of indices and the rows, if `value` is `base[indices] = rows`, or `+=`."""
    given, indices, rows = value.arguments, None, None
    if value.name in ("index_put", "unsafe_index_put") and given["accumulate"] == accumulates:
        indices, rows = given["indices"][0] if len(given["indices"]) == 1 else None, given["values"]
    elif value.name == ("index_add" if accumulates else "index_copy") and given.get("alpha", 1) == 1:
        indices, rows = given["index"] if given["dim"] == 0 else None, given["source"]
    elif value.name == ("scatter_add" if accumulates else "scatter") and "reduce" not in given:
        indices, rows = one_for_each_row(given["index"]) if given["dim"] == 0 else None, given.get("src")
    if indices is None or not isinstance(rows, Value) or indices.fake.dtype not in (torch.int32, torch.int64):
        return None
    return (value.first, indices, rows) if has_shape(rows, _numel(indices), *value.shape[1:]) else None


def repeats_rows(value: Value) -> tuple[Value, Any] | None:
    """The matrix and the count, if `value` is `matrix.repeat_interleave(count, 0)`."""
    if value.name == "expand" and len(value.shape) == 3:
        rows, count, width = value.shape
        return (value.first, count) if has_shape(value.first, rows, 1, width) else None
    return None


def _is_range(value: Value, size: Any) -> bool:
    given = (value := origin(value)).arguments
    counts_up = value.name in ("arange", "iota") and (given.get("start", 0), given.get("step", 1)) == (0, 1)
    return counts_up and statically_known_true(_numel(value) == size)


def _is_full(value: Value, number: int) -> bool:
    value = origin(value)
    name = value.name.removeprefix("new_").removesuffix("_like")
    return {"zeros": 0, "ones": 1}.get(name, value.arguments.get("fill_value")) == number


def _as_counted(counts: Value) -> Value:
    """Before they were cast from floats or booleans."""
    value = origin(counts)
    is_cast = value.name in _CASTS and value.fake.dtype.itemsize >= 4
    return _as_counted(value.first) if is_cast else value


def _sorted_by(value: Value, number: int = 1) -> Value | None:
    """The vector of which `value` is the argsort, or with `number` 0 the sorted values."""
    is_sort = (value.name, value.number) == ("sort", number) or (value.name == "argsort" and number == 1)
    if not is_sort or value.arguments["descending"] or len(value.shape) != 1:
        return None
    return None if value.first.fake.is_floating_point() else value.first


class Slots:
    """The experts that the tokens chose, and the order in which the model has its rows.

    Without `permutation`, each token's rows lie together, as they do where the weights are indexed instead.
    """

    def __init__(self, ids: Value, permutation: Value | None, experts: Any) -> None:
        self.ids, self.permutation, self.experts, self.count = ids, permutation, experts, _numel(ids)
        self.clamps_ids = False  # so an id that names no expert has an effect, unless its row is masked

    @staticmethod
    def sorted_by(permutation: Value, experts: Any) -> "Slots":
        ids = _sorted_by(permutation := origin(permutation))
        expect(ids, "its rows are not sorted by expert")
        assert ids is not None
        return Slots(ids, permutation, experts)

    def is_permutation(self, value: Value) -> bool:
        """A second sort of the same ids may order equal ones otherwise."""
        return origin(value) is self.permutation or self._is_result_of_the_sort(origin(value), 1)

    def _is_result_of_the_sort(self, value: Value, number: int) -> bool:
        is_sorted = self.permutation is not None and value.arguments is self.permutation.arguments
        return is_sorted and value.number == number

    def is_inverse(self, value: Value) -> bool:
        if put := rows_put(value := origin(value), accumulates=False):
            return (
                has_shape(value, self.count) and self.is_permutation(put[1]) and _is_range(put[2], self.count)
            )
        return (permutation := _sorted_by(value)) is not None and self.is_permutation(permutation)

    def is_ids_by_row(self, value: Value, may_clamp: bool = False) -> bool:
        value = origin(value)
        if value.name in ("clamp", "clamp_max", "minimum") and may_clamp:
            given = value.arguments
            highest = given.get("max", given.get("other"))
            self.clamps_ids = True
            is_harmless = given.get("min") in (None, 0) and highest == self.experts - 1
            return is_harmless and self.is_ids_by_row(value.first)
        if self.permutation is None:
            return value is origin(self.ids)
        if taken := rows_taken(value):
            return origin(taken[0]) is origin(self.ids) and self.is_permutation(taken[1])
        return (ids := _sorted_by(value, 0)) is not None and origin(ids) is origin(self.ids)

    def choices_in(self, tokens: Value) -> int | None:
        """K, if `tokens` is the token of each row."""
        given = (tokens := origin(tokens)).arguments
        floors = tokens.name == "floor_divide" or (tokens.name == "div" and given.get("rounding_mode"))
        if floors and isinstance(given["other"], int) and self.is_permutation(tokens.first):
            return given["other"]
        return 1 if self.is_permutation(tokens) else None

    def marks_unrouted_rows(self, mask: Value) -> bool:
        """Whether it is `ids >= experts`, with which Hugging Face's experts skip a slot."""
        if not has_shape(mask, self.count, 1) or (mask := origin(mask)).name != "ge":
            return False
        return mask.arguments["other"] == self.experts and self.is_ids_by_row(mask.first)

    def are_offsets(self, value: Value) -> bool:
        given = (value := _as_counted(value)).arguments
        if value.name == "searchsorted":
            is_right = given["right"] or given["side"] == "right"
            return is_right and self.is_ids_by_row(value.first) and _is_range(given["self"], self.experts)
        return value.name == "cumsum" and len(value.shape) == 1 and self._are_counts(_as_counted(value.first))

    def _are_counts(self, value: Value) -> bool:
        given = value.arguments
        if value.name == "histc":
            covers = given["min"] == 0 and given["max"] in (self.experts - 1, self.experts)
            return covers and given["bins"] == self.experts and self._has_the_ids(value.first)
        if value.name == "bincount":
            return given["weights"] is None and self._has_the_ids(value.first)
        if put := rows_put(value, accumulates=True):
            return _is_full(put[0], 0) and self._has_the_ids(put[1]) and _is_full(put[2], 1)
        if (
            value.name == "sum"
            and given.get("dim") == [0]
            and has_shape(value.first, self.count, self.experts)
        ):
            equal = _as_counted(value.first)
            is_one_hot = equal.name == "eq" and isinstance(equal.arguments["other"], Value)
            is_one_hot = (
                is_one_hot and has_shape(equal.first, self.count, 1) and self._has_the_ids(equal.first)
            )
            return is_one_hot and _is_range(equal.arguments["other"], self.experts)
        return False

    def _has_the_ids(self, value: Value) -> bool:
        return origin(value) is origin(self.ids) or self.is_ids_by_row(value)
