"""Writes recorded compiles as one HTML file that needs nothing else."""

import html
import json
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from xstatic.pkg import dagre  # type: ignore[import-untyped]

from tpcompile.tools.recording import Recording

from .document import document_of

_STYLES = ("frame", "graph", "panels", "timeline")
_SCRIPTS = (
    "dom", "data", "tree", "edges", "layout", "graph", "camera", "passes", "code",
    "details", "report", "search", "timeline", "main",
)  # fmt: skip


def write_page(path: Path, recordings: Sequence[Recording], title: str = "", summary: str = "") -> None:
    """`summary` is plain text to show beside the reports."""
    data = json.dumps(document_of(recordings, title, summary), separators=(",", ":"))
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
