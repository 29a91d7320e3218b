"""The outcome of one program, and how many programs of a run may prove nothing."""

import math
import re
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import pytest

from .reference import Invalid
from .shrink import shrink
from .simulated import simulate

FAULTY = ("failed", "refused")
MISTRACED = "mistraced by PyTorch"
# The largest share of a run, rounded up to whole programs, that may have each of these verdicts. Such a
# program was not compared, or ran an op on gathered inputs, so a fault could hide behind too many of them.
# Over 10,000 programs the shares are about 0.4%, 0.1%, 0 and 11%.
MAX_SHARES = {MISTRACED: 0.01, "unstable": 0.005, "invalid": 0.0, "fell back": 0.2}
_VERDICTS = {"Unstable": "unstable", "ShardingError": "refused"}


class Outcome(NamedTuple):
    verdict: str  # "agreed", or one of `FAULTY` or `MAX_SHARES`. A program that "fell back" agreed too.
    cause: str = ""  # the ops that fell back, or the error's type and place
    detail: str = ""


def outcome_of(program, run=simulate):
    try:
        with warnings.catch_warnings(action="ignore"):
            report = run(program)
    except Invalid as error:
        return Outcome("invalid", detail=str(error))
    except pytest.fail.Exception as error:  # a real rank's traceback
        return _failure(error.msg)
    except Exception:
        return _failure(traceback.format_exc())
    ops = sorted({note.name for note in report.fallbacks}) if report else []
    return Outcome("fell back" if ops else "agreed", " ".join(ops))


def over_the_limit(verdicts: Counter[str]) -> dict[str, int]:
    """The verdicts that too many programs of a run have, each with the number allowed."""
    limits = {verdict: math.ceil(share * verdicts.total()) for verdict, share in MAX_SHARES.items()}
    return {verdict: limit for verdict, limit in limits.items() if verdicts[verdict] > limit}


def _failure(trace):
    last = trace.rpartition("Traceback (most recent call last):")[2]
    kind = found[1] if (found := re.search(r"^(?:[\w.]+\.)?(\w+)", last, re.MULTILINE)) else trace
    frames = re.findall(r'File "(?![^"]*site-packages)[^"]*?(\w+)\.py", line \d+, in (\w+)', last)
    cause = f"{kind} in {'.'.join(frames[-1])}" if frames else kind
    return Outcome(_VERDICTS.get(kind, "failed"), cause, trace[-4000:])


def reproducer(program, outcome, run=simulate):
    """The source of the smallest program found that fails in the same way, and its error."""
    small = shrink(program, lambda smaller: outcome_of(smaller, run)[:2] == outcome[:2])
    return f"{small!r}\n{outcome_of(small, run).detail}"
