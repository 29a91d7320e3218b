"""Turns a measurement into a verdict."""

from dataclasses import replace

from ..runtime.table import Verdict
from .comparison import CANNOT_RUN, INDUCTOR, OURS, UNRIVALLED
from .timing import Timing, margin_between
from .worker import Outcome

# Saved memory buys a larger batch, so a kernel that needs half as much may take about 10% longer.
MEMORY_WORTH = 0.2
LEAST_SAVING = 16 << 20


def verdict_of(outcome: Outcome, gpu: str, host_counts: bool = False) -> Verdict:
    """Compares device times. If `host_counts`, each side costs the longer of its device and host time."""
    if outcome["status"] == "wrong":
        return Verdict(False, f"failed its check on {gpu}: {outcome['reason']}")
    if outcome["status"] != "ok":
        return Verdict(False, f"could not be measured on {gpu}: {outcome['reason']}")
    if UNRIVALLED in outcome:
        return Verdict(True, f"passed its check on {gpu}")
    ours, theirs = (Timing(**outcome["timings"][name]) for name in (OURS, INDUCTOR))
    # Inside a larger graph, Inductor's code needs no call of its own.
    theirs = replace(theirs, host_us=theirs.host_us - outcome["call_us"]["compiled_function"])
    speedup, saved = theirs.cost_us(host_counts) / ours.cost_us(host_counts), _share_saved(outcome)
    needed = (1 + margin_between(ours, theirs)) / (1 + MEMORY_WORTH * saved)
    notes = [
        *[f"in {1 - saved:.0%} of its memory"] * (saved > 0),
        *["limited by the host's time to launch it"] * (host_counts and ours.host_us > ours.median_us),
        *[f"at 1/{outcome.get('shrunk')} of the size, for lack of memory"] * ("shrunk" in outcome),
        *[f"and {needed:.2f}x is needed"] * (speedup < needed),
    ]
    return Verdict(speedup >= needed, ", ".join([f"measured {speedup:.2f}x of Inductor on {gpu}", *notes]))


def _share_saved(outcome: Outcome) -> float:
    peaks = outcome.get("peak_bytes", {OURS: 0, INDUCTOR: 0})
    saved = peaks[INDUCTOR] - peaks[OURS]
    return saved / peaks[INDUCTOR] if saved >= LEAST_SAVING else 0.0


def is_reproducible(outcome: Outcome) -> bool:
    """Whether another try would end the same way. A crash or a lack of memory or of a compiler may not."""
    if outcome["status"] == "wrong":
        return outcome["reference"] == "fp64" and not outcome["reason"].startswith(CANNOT_RUN)
    return UNRIVALLED in outcome or INDUCTOR in outcome.get("timings", {})
