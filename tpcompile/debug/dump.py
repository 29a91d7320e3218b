"""Writes the graph after every pass, with layouts, and the report."""

import itertools
from pathlib import Path

import torch
import torch.distributed as dist
from torch import fx

from ..errors import ShardingError
from ..report import Report
from ..source import source_line


class Dump:
    """One graph's folder, `rank<R>/graph<N>`. Earlier dumps are kept."""

    def __init__(self, root: Path) -> None:
        parent = root / f"rank{dist.get_rank() if dist.is_initialized() else 0}"
        self.folder = next(f for n in itertools.count() if not (f := parent / f"graph{n}").exists())
        self._numbers = itertools.count()
        try:
            self.folder.mkdir(parents=True)
        except OSError as error:
            raise ShardingError(
                f"Cannot write the dump: {error}. Give `dump` a folder that can be written."
            ) from None

    def write_graph(self, stage: str, graph: fx.Graph) -> None:
        lines, place = [], "unknown"
        for node in graph.nodes:
            if (source := source_line(node)) not in (place, "unknown"):
                lines.append(f"\n# {(place := source)}")
            lines.append(_describe(node))
        (self.folder / f"{next(self._numbers):02}_{stage}.txt").write_text("\n".join(lines) + "\n", "utf-8")

    def write_report(self, report: Report) -> None:
        (self.folder / "report.json").write_text(report.to_json() + "\n", "utf-8")


def _describe(node: fx.Node) -> str:
    arguments = ", ".join(
        [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    )
    name = node.op if node.op != "call_function" else getattr(node.target, "__name__", node.target)
    line = f"{node.name}{_type(node.meta.get('val'))} = {name}({arguments})"
    notes = [str(node.meta["layout"])] if "layout" in node.meta else []
    notes += [f"{move.step.kind}: {move.cause}" for move in node.meta.get("moves", ())]
    return f"{line}  # {' | '.join(notes)}" if notes else line


def _type(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    return f": {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
