"""Writes recorded compiles as one HTML file that needs nothing else.

Each pass's graph is compressed by itself, and unpacked only when it is shown.
"""

import base64
import html
import itertools
import json
import string
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from xstatic.pkg import dagre  # type: ignore[import-untyped]

from tpcompile.api.report import Phase
from tpcompile.compiler.ir.node import Move
from tpcompile.layout import Layout

from ..recording import PHASES, Node, Recording
from .changes import Changes, changes_between
from .code import excerpt, inductor_kernels, triton_kernels

_STYLES = ("frame", "graph", "panels", "timeline")
_SCRIPTS = (
    "dom", "data", "tree", "edges", "layout", "graph", "camera", "passes", "code",
    "details", "report", "search", "timeline", "main",
)  # fmt: skip
FORMAT_VERSION = 1
LONGEST_ARGUMENTS = 400
Json = dict[str, Any]


def write_page(path: Path, recordings: Sequence[Recording], title: str = "", summary: str = "") -> None:
    """`summary` is plain text to show beside the reports."""
    graphs = [_GraphWriter(recording).graph() for recording in recordings]
    document = {"version": FORMAT_VERSION, "title": title, "summary": summary, "graphs": graphs}
    data = json.dumps(document, separators=(",", ":"))
    page = string.Template(_static("page.html")).substitute(
        title=html.escape(title or "tpcompile"),
        style="\n".join(_static(f"{name}.css") for name in _STYLES),
        # With no `<`, nothing in the user's names or code can end the element or open a comment.
        data=data.replace("<", "\\u003c"),
        # Not the minified build, which lacks the notices that its licences ask for.
        library=Path(dagre.BASE_DIR, "dagre.js").read_text("utf-8"),
        script="\n".join(_static(f"{name}.js") for name in _SCRIPTS),
    )
    path.write_text(page, "utf-8", "backslashreplace")


def _static(name: str) -> str:
    return (resources.files(__name__) / "static" / name).read_text("utf-8")


class _GraphWriter:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.packs = recording, list[str]()
        # Rows refer to these by number, since many nodes share each.
        self.ops, self.modules, self.sources, self.layouts = (_numbering() for _ in range(4))

    def graph(self) -> Json:
        recording = self.recording
        steps: dict[str, Json] = {}
        for phase in PHASES:
            for name, view in self._views(phase):
                steps.setdefault(name, {"name": name})[phase] = view
        return {
            "report": json.loads(recording.report.to_json())["graphs"][0],
            "error": recording.error,
            "machine": recording.machine and recording.machine.origin,
            "steps": list(steps.values()),
            "timelines": {phase: self._pack(spans) for phase, spans in recording.timelines.items()},
            "generated": {phase: self._pack(inductor_kernels(x)) for phase, x in recording.generated.items()},
            "triton": {op: kernels for op in self.ops if (kernels := triton_kernels(op))},
            "inputs": recording.inputs,
            "ops": list(self.ops),
            "modules": list(self.modules),
            "sources": [{"place": place, "listing": excerpt(place)} for place in self.sources],
            "layouts": [layout and _layout(layout) for layout in self.layouts],
            "packs": self.packs,
        }

    def _views(self, phase: Phase) -> Iterator[tuple[str, Json]]:
        """The phase's graph after each pass. A pass that runs on forward and backward apart is one step."""
        before: list[Node] | None = None
        added_by: dict[str, int] = {}
        stages = [stage for stage in self.recording.stages if stage.half in (None, phase)]
        for number, stage in enumerate(stages):
            nodes = [node for node in stage.nodes if node.phase == phase]
            changes = changes_between(nodes if before is None else before, nodes)
            added_by |= dict.fromkeys(changes.added, number)
            if before is None or any(changes):
                rows = [self._row(node, added_by.get(node.name, 0), changes) for node in nodes]
                removed = [self._row(node, 0, changes) for node in changes.removed]
                self._pack({"nodes": rows, "removed": removed})
            view = {
                "pack": len(self.packs) - 1,
                "nodes": len(nodes),
                "changes": {kind: len(found) for kind, found in changes._asdict().items()},
                "seconds": self.recording.result.stage_seconds.get(stage.name),  # None if it failed
            }
            yield stage.name.removesuffix(f"_{stage.half}"), view
            before = nodes

    def _row(self, node: Node, added_by: int, changes: Changes) -> list[Any]:
        """`nodeOf` in data.js reads it."""
        facts = {"moves": list(map(_move, node.moves)), "collective": node.collective, "kernel": node.kernel}
        optional: Json = {name: value for name, value in facts.items() if value not in (None, [])}
        if node.name in changes.added:
            optional["change"] = "added"
        elif node.name in changes.moved:
            optional["change"] = "moved"
        elif was := changes.changed.get(node.name):
            optional |= {"change": "changed", "was": {field: _earlier(field, x) for field, x in was.items()}}
        return [
            node.name, self.ops[node.op], node.inputs, _clipped(node.arguments), node.type,
            self.layouts[node.layout], self.modules[node.module], self.sources[node.source],
            int(node.is_view), added_by, optional,
        ]  # fmt: skip

    def _pack(self, value: object) -> int:
        packed = zlib.compress(json.dumps(value, separators=(",", ":")).encode(), level=4)
        self.packs.append(base64.b64encode(packed).decode())
        return len(self.packs) - 1


def _numbering() -> defaultdict[Any, int]:
    """Numbers its keys as they are first asked for."""
    return defaultdict(itertools.count().__next__)


def _move(move: Move) -> Json:
    axis = move.step.axis.name if move.step.axis and move.step.communicates else None
    return {"kind": move.step.kind, "axis": axis, "cause": move.cause}


def _earlier(field: str, value: Any) -> str:
    if field == "moves":
        return ", ".join(move.step.kind for move in value)
    return "" if value is None else _clipped(str(value))


def _clipped(text: str) -> str:
    return text if len(text) <= LONGEST_ARGUMENTS else text[:LONGEST_ARGUMENTS] + "…"


def _layout(layout: Layout) -> Json:
    """Layouts of one `family` get one colour."""
    split = ", ".join(sorted({axis.name for each in layout.splits for axis in each.axes}))
    partial = ", ".join(axis.name for axis in layout.partial)
    parts = [f"{what} over {axes}" for what, axes in (("split", split), ("partial", partial)) if axes]
    return {
        "text": str(layout),
        "fullShape": str(list(layout.shape)),
        "family": "; ".join(parts) or "replicated",
        "kind": "partial" if partial else "split" if split else "replicated",
    }
