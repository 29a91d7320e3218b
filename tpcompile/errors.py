"""The errors that tpcompile raises."""

import difflib
from collections.abc import Iterable


class ShardingError(Exception):
    """A mistake in a plan, an annotation or an option. The message names the cause and the mend."""


class CompilerError(RuntimeError):
    """A broken invariant of tpcompile's own, raised in place of a wrong number or a hang."""


def suggestion(word: object, known: Iterable[str], always: bool = False) -> str:
    """A sentence that names the nearest known word, or lists them all if none is near enough."""
    names = list(known)
    nearest = difflib.get_close_matches(str(word), names, n=1, cutoff=0 if always else 0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(map(repr, names))}."
