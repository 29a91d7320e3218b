"""Evaluates the formulas of symbolic sizes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def _rounding(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """A proxy has none of the methods that Python's roundings call."""

    def handler(x: Any, dtype: torch.dtype | None = None) -> Any:
        is_proxy = isinstance(x, fx.Proxy)
        return x.tracer.create_proxy("call_function", function, (x,), {}) if is_proxy else function(x)

    return handler


class _PythonOperators(PythonReferenceAnalysis):
    """The inherited versions of these return sympy expressions, or fail on proxies."""

    trunc_to_int = staticmethod(_rounding(math.trunc))
    floor_to_int = staticmethod(_rounding(math.floor))
    ceil_to_int = staticmethod(_rounding(math.ceil))
    round_to_int = staticmethod(_rounding(round))

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def interpret_size(size: sympy.Expr, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    """Evaluates `size` with Python's operators, on ints, SymInts or proxies."""
    return sympy_interp(_PythonOperators, dict(symbols), size)
