"""Arithmetic on sizes, which are ints or sympy expressions over dynamic lengths."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

import sympy

Size: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = tuple[Size, ...]

# Costs must not depend on the length that a graph was first traced with: ranks can recompile apart.
NOMINAL_LENGTH = 128


class SlotRows(sympy.Function):
    """`max(2, ceil(length / slots))`. The floor of 2 keeps torch from specialising on 0 and 1."""

    is_integer = True
    is_positive = True

    @classmethod
    def eval(cls, length: sympy.Expr, slots: sympy.Expr) -> sympy.Expr | None:
        return sympy.Integer(max(2, -(-int(length) // int(slots)))) if length.is_Integer else None


def plain(size: Size) -> Size:
    """A Python int in place of a sympy one."""
    return int(size) if isinstance(size, sympy.Integer) else size


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


@lru_cache(maxsize=4096)
def _symbolic_quotient(a: Size, b: Size) -> sympy.Expr:
    quotient = sympy.sympify(a) / b
    return sympy.factor(quotient) if quotient.has(sympy.Add) else quotient


def ratio(a: Size, b: Size) -> Fraction | None:
    """`a / b` if it is the same number at every length."""
    if isinstance(a, int) and isinstance(b, int):
        return Fraction(a, b)
    quotient = _symbolic_quotient(a, b)
    return Fraction(quotient.p, quotient.q) if quotient.is_Rational else None


def divide(a: Size, b: Size) -> "Size | None":
    """`a / b` if it is a whole number at every length."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    quotient = _symbolic_quotient(a, b)
    return plain(quotient) if quotient.as_numer_denom()[1] == 1 else None


def exact(a: Size, b: Size) -> Size:
    """`a / b` where the caller knows that it is whole."""
    quotient = divide(a, b)
    if quotient is None:
        raise ArithmeticError(f"{b} does not divide {a}")
    return quotient


def same(a: Size, b: Size) -> bool:
    return a == b or (not isinstance(a, int) and not isinstance(b, int) and ratio(a, b) == 1)


@lru_cache(maxsize=4096)
def nominal(size: Size) -> int:
    """The size with every dynamic length at one fixed value."""
    if isinstance(size, int):
        return size
    return max(1, int(size.subs(dict.fromkeys(size.free_symbols, NOMINAL_LENGTH))))
