"""A mask as a formula: pointwise ops on *terms*, each of which varies with the query or the key, not both.

It travels as JSON. The terms are numbered first, and then each step's result. The last value is the mask.
With the documents of the queries and of the keys as terms 0 and 1, and two scalars as 2 and 3:

    [["eq.Tensor", [{"value": 0}, {"value": 1}], {}],
     ["where.self", [{"value": 4}, {"value": 2}, {"value": 3}], {}]]
"""

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    op: str  # an ATen op with its overload
    args: Sequence[Any]
    kwargs: dict[str, Any]


def value_number(number: int) -> dict[str, int]:
    """The argument that stands for a term, or for an earlier step's result."""
    return {"value": number}


def formula_text(steps: Sequence[Step]) -> str:
    return json.dumps(steps, default=lambda dtype: {"dtype": str(dtype).removeprefix("torch.")})


@functools.cache
def _parsed(text: str) -> list[tuple[Any, Any, Any]]:
    return [(operator.attrgetter(op)(torch.ops.aten), args, kwargs) for op, args, kwargs in json.loads(text)]


def evaluate(text: str, terms: Sequence[Tensor]) -> Tensor:
    values = list(terms)

    def argument(x: Any) -> Any:
        if not isinstance(x, dict):
            return x
        return values[x["value"]] if "value" in x else getattr(torch, x["dtype"])

    for op, args, kwargs in _parsed(text):
        values.append(op(*map(argument, args), **{name: argument(x) for name, x in kwargs.items()}))
    return values[-1]
