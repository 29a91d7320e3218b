"""Writes the graph after every pass, the report and the page."""

import contextlib
import itertools
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist
from torch import fx

from ..errors import ShardingError
from ..passes.pipeline import Pipeline
from ..report import Report
from .recording import Recording, Stage
from .snapshot import Snapshots


@contextlib.contextmanager
def dumping(pipeline: Pipeline, module: fx.GraphModule, root: Path) -> Iterator[None]:
    """Each pass is written as it ends, so that a process that is killed leaves what it got to."""
    folder, recording = _new_folder(root), Recording(pipeline)

    def write_stage(name: str, _: fx.Graph) -> None:
        text = _text(recording.stages[-1])
        (folder / f"{len(recording.stages) - 1:02}_{name}.txt").write_text(text, "utf-8")

    pipeline.observers.append(write_stage)
    try:
        yield
    except Exception as error:
        recording.error = "".join(traceback.format_exception(error))
        (folder / "error.txt").write_text(recording.error, "utf-8")
        raise
    finally:
        (folder / "report.json").write_text(recording.report.to_json() + "\n", "utf-8")


def _new_folder(root: Path) -> Path:
    """`rank<R>/graph<N>`. Making it is what claims it, so jobs may share `root`."""
    parent = root / f"rank{dist.get_rank() if dist.is_initialized() else 0}"
    folders = (parent / f"graph{number}" for number in itertools.count())
    try:
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (folder := next(folders)).mkdir()
                return folder
    except OSError as error:
        raise ShardingError(
            f"Cannot write the dump: {error}. Give `dump` a folder that can be written."
        ) from None


def _text(stage: Stage) -> str:
    lines, place = [], "unknown"
    for node in stage.nodes:
        if node.source not in (place, "unknown"):
            lines.append(f"\n# {(place := node.source)}")
        lines.append(str(node))
    return "\n".join(lines) + "\n"


class Dump:
    """The backend's way in, until it calls `dumping`."""

    def __init__(self, root: Path) -> None:
        self.folder, self._numbers = _new_folder(root), itertools.count()

    def write_graph(self, stage: str, graph: fx.Graph) -> None:
        text = _text(Stage(stage, None, Snapshots().take(graph)))
        (self.folder / f"{next(self._numbers):02}_{stage}.txt").write_text(text, "utf-8")

    def write_report(self, report: Report) -> None:
        (self.folder / "report.json").write_text(report.to_json() + "\n", "utf-8")
