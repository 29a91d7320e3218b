"""The terminal's view of an explanation, or of two side by side."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tpcompile.api.report import Collective, Note

from ..scenario import ROLES
from ..text import amount, duration, listed, short_source, size, table
from .explanation import Explanation
from .extrapolation import in_any_layer, without_layer_numbers
from .surprises import surprises_of

WIDTH = 120
# How many rows of each section are shown without --all, so that the view fits a screen.
ROWS = {"surprises": 3, "plan": 4, "collectives": 9, "notes": 2, "changed entries": 10}
PLAN_LINES = 2


def view(e: Explanation, everything: bool = False) -> str:
    rows = {section: None if everything else count for section, count in ROWS.items()}
    notes = {"Fallbacks": e.step.fallbacks, "Declined": e.step.declined}
    waste = {"Repeated work": e.step.repeated_work, "Moved weights": e.step.moved_weights}
    notes |= {title: in_any_layer(each) for title, each in waste.items() if each}
    sections = [
        _heading(e),
        _surprise_lines(e, rows["surprises"]),
        _estimates(e),
        ["Plan", *_first(_plan(e, everything), rows["plan"])],
        _collectives(e.step.collectives, rows["collectives"]),
        _kernels(e) + [line for title, each in notes.items() for line in _notes(title, each, rows["notes"])],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _wrapped(text: str, indent: str = "  ", further: str = "    ", most: int | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, indent, further, break_long_words=False, break_on_hyphens=False)
    wrapper.max_lines, wrapper.placeholder = most, " ..."
    return wrapper.wrap(text)


def _first(entries: Sequence[list[str]], count: int | None) -> list[str]:
    shown = entries if count is None or len(entries) <= count + 1 else entries[:count]
    rest = [f"  and {len(entries) - len(shown)} more, which --all shows"] * (len(shown) < len(entries))
    return [line for entry in shown for line in entry] + rest


def _step_text(e: Explanation) -> str:
    scenario = e.scenario
    batch = (
        f"{scenario.batch} x {scenario.length} tokens" if scenario.length else f"a batch of {scenario.batch}"
    )
    return f"{'training' if e.memory.gradients else 'inference'} on {batch} in {scenario.dtype}"


def _heading(e: Explanation) -> list[str]:
    parameters = amount(sum(weight.elements for weight in e.weights))
    text = f"{e.scenario.model}: {parameters} parameters on {e.scenario.mesh_text}, {_step_text(e)}"
    text += ", sequence parallel" * e.scenario.sequence_parallel
    note = f"Compiled with {e.shortening}, and extrapolated to all. --every-layer compiles each."
    return _wrapped(text, "") + _wrapped(_roles(e), "") + [note] * bool(e.shortening)


def _roles(e: Explanation) -> str:
    text = e.scenario.roles_text and f"Roles: {e.scenario.roles_text}."
    if borrowed := [axis for axis in e.context_axes if axis not in e.scenario.context_parallel]:
        text += f" There is only one sequence, so it is split over {listed(borrowed)}."
    return text


def _surprise_lines(e: Explanation, count: int | None) -> list[str]:
    entries = []
    for number, each in enumerate(surprises_of(e), 1):
        cost = f" Estimated at {duration(each.seconds)}." if each.seconds else ""
        entries.append(
            _wrapped(f"{number}. {each.text}{cost}", "  ", " " * 5)
            + _wrapped(f"Fix: {each.fix}", " " * 5, " " * 10)
        )
    return ["Surprises, costliest first" if entries else "Surprises: none", *_first(entries, count)]


def _estimates(e: Explanation) -> list[str]:
    memory, time, room = e.memory, e.time, e.hardware.memory
    parts = [*zip(("parameters", "gradients", "optimizer", "saved activations"), memory, strict=False)]
    parts.append(("gathered weights", memory.gathered))
    held = ", ".join(f"{name} {size(count)}" for name, count in parts if count)
    return [
        f"Estimates for a rank, by the {e.hardware.name} preset. Nothing was measured.",
        *_wrapped(
            f"Memory  peak {size(memory.peak)}{f' of {size(room)}' if room else ''}: {held}", further=" " * 10
        ),
        f"  Time    step {duration(time.step)}: compute {duration(time.compute)}, exposed communication "
        f"{duration(time.exposed)} (the links are busy for {duration(time.communication)})",
    ]


def _spec_text(entry: Any) -> str:
    return "replicate" if not any(entry) else json.dumps(entry, default=repr).replace('"', "")


def _plan(e: Explanation, everything: bool) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name, entry in sorted(e.plan.items(), key=lambda item: not any(item[1])):
        groups.setdefault(_spec_text(entry), []).append(name)
    width = max(map(len, groups), default=0)
    lines = None if everything else PLAN_LINES
    return [
        _wrapped(", ".join(_short(names)), f"  {entry:<{width}}  ", " " * (width + 4), lines)
        for entry, names in groups.items()
    ]


def _short(names: Iterable[str]) -> Iterator[str]:
    """`layers.*.mlp.up.weight` and `layers.*.mlp.gate.weight` are `layers.*.{mlp.up, mlp.gate}`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        prefix, star, rest = name.removesuffix(".weight").rpartition("*.")
        groups.setdefault(prefix + star, []).append(rest)
    for prefix, rests in groups.items():
        joined = ", ".join(rests)
        yield prefix + (f"{{{joined}}}" if prefix and len(rests) > 1 else joined)


def _collectives(collectives: list[Collective], count: int | None) -> list[str]:
    groups: dict[tuple[str, ...], list[Collective]] = {}
    for each in collectives:
        key = each.phase, each.kind, each.axis, *_folded(each, is_brief=count is not None)
        groups.setdefault(key, []).append(each)
    rows, causes = [], []
    for (*what, _, cause), members in sorted(groups.items(), key=lambda item: -_total_bytes(item[1])):
        mean = "~" * (len({x.bytes for x in members}) > 1) + size(_total_bytes(members) / len(members))
        sources = Counter(short_source(each.source) for each in members)
        rows.append([f"{len(members)} x", mean, *what, sources.most_common(1)[0][0], "|"])
        causes.append(cause)
    lines = [line[:-1] for line in table(rows, right=(0, 1), gap=" ")]
    entries = [_wrapped(cause, line, " " * len(line)) for cause, line in zip(causes, lines, strict=True)]
    title = f"Collectives: {len(collectives):,}, of {size(_total_bytes(collectives))} in all"
    return [title if collectives else "Collectives: none", *_first(entries, count)]


def _folded(collective: Collective, is_brief: bool) -> tuple[str, str]:
    """A source and a cause that equal layers share. If `is_brief`, so do all gradients and weights."""
    if is_brief and "gradient needs it" in collective.cause:
        return "", "gradients are partial sums" if "reduce" in collective.kind else "gradients change layout"
    if is_brief and collective.cause.startswith("a weight in ") and collective.kind == "all_gather":
        return "", "weights are gathered" + " again" * (", again" in collective.cause)
    cause = re.sub(r"part \d+ of (\d+)", r"in \1 parts", without_layer_numbers(collective.cause))
    if is_brief:  # the source line says the rest
        cause = re.sub(r"(?<= in )\S*\.(?=\S*[a-z]\S* is )", "", cause)
    return collective.source, re.sub(r"bucket with \d+ more", "bucket", cause)


def _total_bytes(collectives: Iterable[Collective]) -> int:
    return sum(each.bytes for each in collectives)


def _kernels(e: Explanation) -> list[str]:
    counts = Counter(kernel.name for kernel in e.step.kernels)
    if not counts:
        return ["Kernels: none" + ", as on any CPU" * (not e.hardware.is_gpu)]
    return [
        'Kernels that apply. On a GPU, kernels="auto" keeps those that it measures to be better.',
        *_wrapped(", ".join(f"{name}({count})" for name, count in counts.items()), further="  "),
    ]


def _notes(title: str, notes: list[Note], count: int | None) -> list[str]:
    counts = Counter(str(Note(note.name, note.reason, short_source(note.source))) for note in notes)
    entries = [_wrapped(f"{times} x {text}") for text, times in counts.most_common()]
    return [title if notes else f"{title}: none", *_first(entries, count)]


def side_by_side(a: Explanation, b: Explanation, everything: bool = False) -> str:
    lines = [f"{a.scenario.model}, for a rank. Memory and time are estimates: nothing was measured."]
    differences = [[*row, ""] for row in _differences(a, b, everything)]
    lines += table([["", "A", "B", "B / A"], *differences, *_compared_estimates(a, b)])
    for label, e in (("A", a), ("B", b)):
        title, *entries = _surprise_lines(e, None if everything else 1)
        lines += ["", f"{label}: {title}", *entries]
    return "\n".join(lines)


def _differences(a: Explanation, b: Explanation, everything: bool) -> Iterator[list[str]]:
    yield ["Mesh", *(f"{e.scenario.mesh_text} of {e.hardware.name}" for e in (a, b))]
    for role in (role for role in ROLES if any(getattr(e.scenario, role) for e in (a, b))):
        yield [role, *(",".join(getattr(e.scenario, role)) or "-" for e in (a, b))]
    yield ["Step", _step_text(a), _step_text(b)]
    if a.scenario.sequence_parallel or b.scenario.sequence_parallel:
        yield ["Sequence parallel", *("yes" if e.scenario.sequence_parallel else "no" for e in (a, b))]
    changed = [name for name in a.plan | b.plan if a.plan.get(name) != b.plan.get(name)]
    shown = changed if everything else changed[: ROWS["changed entries"]]
    for name in shown:
        yield [name, *(_spec_text(e.plan[name]) if name in e.plan else "-" for e in (a, b))]
    if shown != changed:
        yield [f"and {len(changed) - len(shown)} more, which --all shows", "", ""]
    steps = a.step, b.step
    for kind, axis in dict.fromkeys((each.kind, each.axis) for step in steps for each in step.collectives):
        sides = ([x for x in step.collectives if (x.kind, x.axis) == (kind, axis)] for step in steps)
        yield [
            f"{kind} over {axis}",
            *(f"{len(x):,} of {size(_total_bytes(x))}" if x else "-" for x in sides),
        ]
    for name in ("kernels", "fallbacks", "declined", "repeated_work", "moved_weights"):
        counts = [len(getattr(step, name)) for step in steps]
        if any(counts) or "_" not in name:
            yield [name.replace("_", " ").capitalize(), *(f"{count:,}" for count in counts)]


def _compared_estimates(a: Explanation, b: Explanation) -> Iterator[list[str]]:
    for title, show, ours, theirs in (
        ("Memory", size, a.memory, b.memory),
        ("Time", duration, a.time, b.time),
    ):
        for name, x, y in zip(ours._fields, ours, theirs, strict=True):
            if x or y or name != "gathered":
                yield [f"{title}: {name}", show(x), show(y), f"{y / x:.2f}x" if x else ""]
