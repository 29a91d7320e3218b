"""Results as text."""

import statistics
from collections import Counter

from bench.kernels import results as figures
from bench.kernels.results import CEILINGS, NOT_RUN, Result, Results
from bench.kernels.targets import TARGETS, Goal
from bench.text import aligned
from tpcompile_kernels.tuning.comparison import OURS

NOISE = 0.02  # two runs can differ by this much though their quartiles do not overlap


def render(results: Results) -> str:
    ran = {name: result for name, result in results.cases.items() if result["status"] != NOT_RUN}
    header = "case|status|us|spread|host us|TFLOP/s|GB/s|roofline|peak MiB|speedup|over|its MiB|targets"
    rows = [_row(results, name, result) for name, result in ran.items() if name != CEILINGS]
    reasons = [f"{name}: {result['reason']}" for name, result in ran.items() if "reason" in result]
    reasons += [f"{name}: {line}" for name, result in ran.items() for line in figures.rejected_tiles(result)]
    # A baseline that should have run and did not would flatter us.
    missing = Counter(
        baseline for r in ran.values() if "timings" in r for baseline in r.get("unavailable", ())
    )
    reasons += [f"{baseline} could not run in {times} of the cases" for baseline, times in missing.items()]
    targets = [["kernel", "target", "worst", "median", "best", "result"]]
    targets += [_target_row(results, target) for target in TARGETS]
    statuses = Counter(result["status"] for name, result in results.cases.items() if name != CEILINGS)
    total = ", ".join(f"{times} {status}" for status, times in statuses.items())
    parts = [
        _heading(results),
        aligned([header.split("|"), *rows]),
        "\n".join(reasons),
        aligned(targets),
        total,
    ]
    return "\n\n".join(filter(None, parts))


def _heading(results: Results) -> str:
    software = f"torch {results.machine['torch']}, Triton {results.machine['triton']}"
    if results.gpu is None:
        return f"Triton's interpreter, {software}: results are checked, and no speed is measured."
    ceilings = results.ceilings
    if "gb_per_s" not in ceilings:
        return f"{results.gpu}, {software}"
    roofline = f"{ceilings['tflop_per_s']:,.0f} TFLOP/s and {ceilings['gb_per_s']:,.0f} GB/s"
    return f"{results.gpu}, {software}. Its measured roofline is {roofline}."


def _shown(figure: float | None, form: str, unit: str = "") -> str:
    return f"{figure:{form}}{unit}" if figure else ""


def _spread(result: Result) -> float | None:
    """The distance between the quartiles, over the median."""
    if timing := result.get("timings", {}).get(OURS):
        low, high = timing["quartiles_us"]
        return (high - low) / timing["median_us"]
    return None


def _row(results: Results, name: str, result: Result) -> list[str]:
    baseline, peaks = figures.best_baseline(result), result.get("peak_bytes", {})
    measured = ((target, target.figure(results, result)) for target in TARGETS if target.covers(result))
    return [
        name,
        result["status"],
        _shown(figures.microseconds(result), ",.1f"),
        _shown(_spread(result), ".1%"),
        _shown(result.get("timings", {}).get(OURS, {}).get("host_us"), ",.0f"),
        _shown(figures.tflop_per_s(result), ",.1f"),
        _shown(figures.gb_per_s(result), ",.0f"),
        _shown(results.share_of_roofline(result), ".0%"),
        _shown(peaks.get(OURS, 0) / 2**20, ",.1f"),
        _shown(figures.speedup(result), ".2f", "x"),
        baseline or "",
        _shown(peaks.get(baseline, 0) / 2**20, ",.1f"),
        "; ".join(_beside(target, figure) for target, figure in measured),
    ]


def _beside(target: Goal, figure: float | None) -> str:
    if figure is None:
        return f"not measured ({target})"
    return f"{target.format(figure)} {'met' if target.is_met(figure) else 'missed'} ({target})"


def _target_row(results: Results, target: Goal) -> list[str]:
    covered = [result for result in results.cases.values() if target.covers(result)]
    found = (target.figure(results, result) for result in covered)
    measured = sorted((figure for figure in found if figure is not None), reverse=target.at_most)
    failed = sum(result["status"] not in ("ok", NOT_RUN) for result in covered)
    failures = f"; {failed} failed to give a figure" if failed else ""
    if not measured:
        return [target.kernel, str(target), "", "", "", f"not measured{failures}"]
    missed = sum(not target.is_met(figure) for figure in measured)
    summary = f"missed in {missed}" if missed else f"met in {len(measured)}"
    spread = map(target.format, (measured[0], statistics.median(measured), measured[-1]))
    return [target.kernel, str(target), *spread, f"{summary} of {len(measured)} measured{failures}"]


def progress(name: str, result: Result) -> str:
    """One line, as a case ends."""
    detail = result.get("reason", "")
    if speedup := figures.speedup(result):
        detail = f"{speedup:.2f}x {figures.best_baseline(result)}"
    return f"{name:<46} {result['seconds']:4.0f} s  {result['status']:<7} {detail}".rstrip()


def compare(before: Results, after: Results) -> str:
    rows = [["case", "us before", "us after", "change", "speedup before", "speedup after", "result"]]
    shared = [name for name in after.cases if name in before.cases and name != CEILINGS]
    for name in shared:
        old, new = before.cases[name], after.cases[name]
        times = figures.microseconds(old), figures.microseconds(new)
        change = f"{times[1] / times[0] - 1:+.1%}" if times[0] and times[1] else ""
        speedups = (_shown(figures.speedup(result), ".2f", "x") for result in (old, new))
        rows.append([name, *(_shown(time, ",.1f") for time in times), change, *speedups, _change(old, new)])
    alone = (before.cases.keys() ^ after.cases.keys()) - {CEILINGS}
    notes = [f"before: {_heading(before)}", f"after: {_heading(after)}"]
    if before.gpu != after.gpu:
        notes.append("The GPUs differ, so compare the speedups and not the times.")
    notes.append(f"{len(shared)} cases are in both files, and {len(alone)} in only one.")
    return "\n\n".join(filter(None, [aligned(rows), "\n".join(notes)]))


def _change(old: Result, new: Result) -> str:
    if old["status"] != new["status"]:
        return f"{old['status']}, then {new['status']}"
    if not (figures.microseconds(old) and figures.microseconds(new)):
        return "not timed"
    (old_low, old_high), (new_low, new_high) = (r["timings"][OURS]["quartiles_us"] for r in (old, new))
    if new_low > old_high * (1 + NOISE):
        return "slower"
    return "faster" if old_low > new_high * (1 + NOISE) else "within the spread"
