"""The errors that tpcompile raises."""

import difflib
import reprlib
from collections.abc import Iterable


class ShardingError(Exception):
    """A mistake in a plan, an annotation or an option. The message names the cause and the fix."""


class CompilerError(RuntimeError):
    """A broken invariant of tpcompile's own, raised in place of a wrong number or a hang."""


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 200, 200
        self.maxlist = self.maxtuple = 8

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else "a huge number"


def brief(value: object) -> str:
    """`repr`, cut short. What a user hands in can be vast, or hold itself."""
    return shortened(_Brief().repr(value))


def shortened(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:300]}..."


def suggestion(word: object, known: Iterable[str], always: bool = False) -> str:
    """A sentence that names the nearest known word, or lists them all if none is near enough."""
    names, typed = list(known), shortened(word) if isinstance(word, str) else brief(word)
    nearest = difflib.get_close_matches(typed, names, n=1, cutoff=0 if always else 0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(map(repr, names))}."
