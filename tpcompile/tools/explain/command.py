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
from tpcompile.errors import ShardingError
from tpcompile.tools.setting import Setting

from .comparison import side_by_side
from .explanation import Explanation, explain
from .grid import grid
from .hardware import HARDWARE
from .surprises import surprises_of
from .text import printable
from .values import find_value
from .view import mesh_of, view
from .why import why


def run(arguments: argparse.Namespace) -> int:
    sides = [arguments, *filter(None, [arguments.versus])]
    asked, settings = sides[-1], [Setting.from_arguments(side) for side in sides]
    for setting in settings[1:]:
        if setting.plan:
            Plan.load(setting.plan)  # so that a mistake in it does not wait for the first compile
        if arguments.batch is None:  # steps are compared at one batch
            batch = setting.batch or math.lcm(*(each.replicas for each in settings))
            settings = [replace(each, batch=None if batch == 1 else batch) for each in settings]
    with contextlib.redirect_stdout(sys.stderr):  # the model's own prints
        explanations = [
            explain(
                setting,
                HARDWARE[side.hardware],
                loss_only=side.loss_only,
                every_layer=side.every_layer,
                records_all=asked.html is not None and side is arguments,
            )
            for side, setting in zip(sides, settings, strict=True)
        ]
    first = explanations[0]
    if asked.json:
        document = as_json(first) | ({"versus": as_json(explanations[1])} if arguments.versus else {})
        _write(asked.json, lambda path: path.write_text(json.dumps(document, indent=2) + "\n", "utf-8"))
    if asked.html:
        from tpcompile.tools.page import write_page

        title = f"{first.setting.model} on {mesh_of(first)}" + (f", {first.repeats}" if first.repeats else "")
        _write(
            asked.html,
            lambda path: write_page(path, [x.recording for x in first.graphs], title, view(first, True)),
        )
    answers = [why(e, find_value(e, name)) for name in asked.why for e in explanations]
    answers += [grid(e.setting.mesh, find_value(e, name)) for name in asked.grid for e in explanations]
    if not answers:
        answers = [
            side_by_side(first, explanations[1], asked.all) if arguments.versus else view(first, asked.all)
        ]
    print(printable("\n\n".join(answers)))
    return 0


def as_json(e: Explanation) -> dict[str, Any]:
    """The format of `reports().to_json()`, with more keys."""
    document = json.loads(e.reports.to_json())
    for graph, calls in zip(document["graphs"], e.tally.calls, strict=True):
        graph["calls"] = calls
    plan_file = e.setting.plan and str(e.setting.plan)
    return document | {
        "setting": asdict(e.setting) | {"plan": plan_file, "hardware": e.hardware.name},
        "extrapolated_from": e.repeats and str(e.repeats),
        "plan": json.loads(json.dumps(e.plan, default=repr)),
        "memory": e.memory._asdict(),
        "time": e.time._asdict(),
        "surprises": [surprise._asdict() for surprise in surprises_of(e)],
    }


def _write(path: Path, write: Callable[[Path], object]) -> None:
    try:
        write(path)
    except OSError as error:
        raise ShardingError(f"Cannot write {path}: {error.strerror or error}.") from None
