"""Finds which of the kernels' activations a formula is, and its constants, from its values in fp64.

As in `probe`, analytic functions that agree at some points are the same. Clamps are allowed as well. A clamp
changes a whole half of the line, so the points lie close together near zero and reach far out.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tpcompile.blockwise.formula import evaluate
from tpcompile.compat import aten
from tpcompile_kernels.experts import FUNCTIONS, Activation

from .matching import FusionDeclined
from .probe import ELEMENTWISE, TOLERANCE

_ANALYTIC = ELEMENTWISE | {aten.silu, aten.gelu, aten.square}
_CLAMPS = {aten.clamp, aten.clamp_min, aten.clamp_max, aten.clip, aten.hardtanh, aten.relu}
_SMALL, _HUGE = 2.0**-6, 1e38  # within any limit, and beyond any
_DIGITS = 9  # more than fp32 keeps, and fewer than the arithmetic here


@functools.lru_cache(maxsize=256)
def activation_in(formula: str, is_gated: bool) -> Activation:
    for op, *_ in json.loads(formula):
        if getattr(aten, name := op.partition(".")[0]) not in _ANALYTIC | _CLAMPS:
            raise FusionDeclined(f"its activation calls {name}, which the kernels do not know")

    def function(gate: Tensor, up: Tensor) -> Tensor:
        return evaluate(formula, (gate, up) if is_gated else (gate,))

    gate, up = _points()
    wanted = function(gate, up)
    for guess in _guesses(lambda *point: function(*map(_in_fp64, point)), is_gated):
        # Where a curve dies out, its spellings cancel differently. So errors count against gate * up.
        scale = guess._replace(function="relu")(gate.abs(), up if is_gated else None).abs() + wanted.abs()
        if ((guess(gate, up if is_gated else None) - wanted).abs() <= TOLERANCE * scale).all():
            return guess
    raise FusionDeclined("its activation is none that the kernels know")


def _guesses(at: Callable[[float, float], Tensor], is_gated: bool) -> Iterator[Activation]:
    """Each function, with the only constants that could fit."""
    curve, shift, limit = at(_SMALL, 0), 0.0, None
    if is_gated:  # the value is curve * (up + shift)
        curve = (at(_SMALL, _SMALL) - at(_SMALL, 0)) / _SMALL
        shift = _rounded(at(_SMALL, 0) / curve)
        largest = _rounded(at(_SMALL, _HUGE) / curve - shift)
        limit = largest if 0 < largest < _HUGE / 2 else None
    yield from (Activation(name, 1.0, limit, shift) for name in FUNCTIONS)
    if 0 < (alpha := _rounded(torch.logit(curve / _SMALL) / _SMALL)) < math.inf:
        yield Activation("silu", alpha, limit, shift)


def _rounded(number: Tensor) -> float:
    return float(f"{number.item():.{_DIGITS}g}")


def _in_fp64(numbers: float) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _points() -> tuple[Tensor, Tensor]:
    """Every gate with every up."""
    spaced = functools.partial(torch.logspace, dtype=torch.float64, device="cpu")
    sizes = torch.cat([spaced(-3, 3, 49), spaced(-30, 38, 18)])
    line = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(line, line, indexing="ij")
    return gate, up
