"""Runs `tpcompile explain`, and writes what it was asked for."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tpcompile.api.plan import Plan
from tpcompile.api.report import Reports
from tpcompile.errors import ShardingError

from ..scenario import Scenario
from ..text import printable
from .explanation import Explanation, explain
from .grid import grid
from .hardware import HARDWARE
from .surprises import surprises_of
from .view import side_by_side, view
from .why import find_value, why


def run(arguments: argparse.Namespace) -> int:
    sides = [arguments, *filter(None, [arguments.versus])]
    asked, scenarios = sides[-1], [Scenario.from_arguments(side) for side in sides]
    for scenario in scenarios[1:]:
        if scenario.plan:
            Plan.load(scenario.plan)  # report a mistake in it now, not after the first compile
        if arguments.batch is None:  # compare both at the same batch size
            batch = scenario.batch or math.lcm(*(each.replicas for each in scenarios))
            scenarios = [replace(each, batch=None if batch == 1 else batch) for each in scenarios]
    with contextlib.redirect_stdout(sys.stderr):  # the model's own prints
        explanations = [
            explain(
                scenario,
                HARDWARE[side.hardware],
                loss_only=side.loss_only,
                every_layer=side.every_layer,
                records_all=asked.html is not None and side is arguments,
            )
            for side, scenario in zip(sides, scenarios, strict=True)
        ]
    first, second = explanations[0], explanations[-1]
    if asked.json:
        document = as_json(first) | ({"versus": as_json(second)} if arguments.versus else {})
        _write(asked.json, lambda path: path.write_text(json.dumps(document, indent=2) + "\n", "utf-8"))
    if asked.html:
        from ..page import write_page

        title = f"{first.scenario.model} on {first.scenario.mesh_text}"
        title += f", {first.shortening}" if first.shortening else ""
        _write(asked.html, lambda path: write_page(path, first.graphs, title, view(first, True)))
    answers = [why(e, find_value(e, name)) for name in asked.why for e in explanations]
    answers += [grid(e.scenario.mesh, find_value(e, name)) for name in asked.grid for e in explanations]
    if not answers:
        answers = [side_by_side(first, second, asked.all) if arguments.versus else view(first, asked.all)]
    print(printable("\n\n".join(answers)))
    return 0


def as_json(e: Explanation) -> dict[str, Any]:
    """The format of `reports().to_json()`, with more keys. Scripts read these, so they must not change."""
    document = json.loads(Reports(e.totals.reports).to_json())
    for graph, calls in zip(document["graphs"], e.totals.calls, strict=True):
        graph["calls"] = calls
    plan_file = e.scenario.plan and str(e.scenario.plan)
    return document | {
        "setting": asdict(e.scenario) | {"plan": plan_file, "hardware": e.hardware.name},
        "extrapolated_from": e.shortening and str(e.shortening),
        "plan": json.loads(json.dumps(e.plan, default=repr)),
        "memory": e.memory._asdict(),
        "time": e.time._asdict(),
        "surprises": [
            {"kind": kind, "text": text, "mend": fix, "seconds": seconds}
            for kind, text, fix, seconds in surprises_of(e)
        ],
    }


def _write(path: Path, write: Callable[[Path], object]) -> None:
    try:
        write(path)
    except OSError as error:
        raise ShardingError(f"Cannot write {path}: {error.strerror or error}.") from None
