"""Two explanations side by side."""

from collections.abc import Iterator

from tpcompile.tools.text import duration, size, table

from .explanation import Explanation
from .view import spec_text, step_text, surprise_lines, total_bytes

PLAN_ROWS = 10


def side_by_side(a: Explanation, b: Explanation, everything: bool = False) -> str:
    lines = [f"{a.scenario.model}, for a rank. Memory and time are estimates: nothing was measured."]
    lines += table(
        [["", "A", "B", "B / A"], *([*row, ""] for row in _differences(a, b, everything)), *_estimates(a, b)]
    )
    for label, e in (("A", a), ("B", b)):
        title, *entries = surprise_lines(e, None if everything else 1)
        lines += ["", f"{label}: {title}", *entries]
    return "\n".join(lines)


def _differences(a: Explanation, b: Explanation, everything: bool) -> Iterator[list[str]]:
    yield ["Mesh", *(f"{e.scenario.mesh_text} of {e.hardware.name}" for e in (a, b))]
    yield ["Step", step_text(a), step_text(b)]
    if a.scenario.sequence_parallel or b.scenario.sequence_parallel:
        yield ["Sequence parallel", *("yes" if e.scenario.sequence_parallel else "no" for e in (a, b))]
    changed = [name for name in a.plan | b.plan if a.plan.get(name) != b.plan.get(name)]
    shown = changed if everything else changed[:PLAN_ROWS]
    for name in shown:
        yield [name, *(spec_text(e.plan[name]) if name in e.plan else "-" for e in (a, b))]
    if shown != changed:
        yield [f"and {len(changed) - len(shown)} more, which --all shows", "", ""]
    steps = a.step, b.step
    for kind, axis in dict.fromkeys((each.kind, each.axis) for step in steps for each in step.collectives):
        sides = ([x for x in step.collectives if (x.kind, x.axis) == (kind, axis)] for step in steps)
        yield [f"{kind} over {axis}", *(f"{len(x):,} of {size(total_bytes(x))}" if x else "-" for x in sides)]
    for name in ("kernels", "fallbacks", "declined"):
        yield [name.capitalize(), *(f"{len(getattr(step, name)):,}" for step in steps)]


def _estimates(a: Explanation, b: Explanation) -> Iterator[list[str]]:
    for title, show, ours, theirs in (
        ("Memory", size, a.memory, b.memory),
        ("Time", duration, a.time, b.time),
    ):
        for name, x, y in zip(ours._fields, ours, theirs, strict=True):
            yield [f"{title}: {name}", show(x), show(y), f"{y / x:.2f}x" if x else ""]
