"""Writes the graph after every stage, the report and the page."""

import contextlib
import itertools
import shutil
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist
from torch import fx

from tpcompile.api.report import Phase
from tpcompile.compat.provenance import is_restart, listening_to_inductor
from tpcompile.compiler.runner import PipelineRunner
from tpcompile.compiler.stage import StageEnd
from tpcompile.errors import ShardingError

from .page import write_page
from .recording import Generated, Node, Recording, Snapshots


@contextlib.contextmanager
def dumping(runner: PipelineRunner, traced: fx.GraphModule, root: Path) -> Iterator[None]:
    """Dumps the compile of Dynamo's graph `traced` that runs inside, however it ends."""
    dump = _Dump(runner, traced, _new_folder(root))
    uses_inductor = runner.options.codegen == "inductor"
    try:
        with listening_to_inductor(dump.write_code) if uses_inductor else contextlib.nullcontext():
            yield
    except BaseException as error:
        if is_restart(error):
            shutil.rmtree(dump.folder, ignore_errors=True)
        else:
            dump.write_failure(error, traced.graph)
            dump.finish()
        raise
    dump.finish()


class _Dump(Recording):
    """Each stage is written as it ends, so that a process that is killed leaves what it got to."""

    def __init__(self, runner: PipelineRunner, traced: fx.GraphModule, folder: Path) -> None:
        super().__init__(runner, traced)
        self.folder = folder
        self._dynamo_snapshots, self._dynamo_numbers = Snapshots(), itertools.count()
        self._wrappers = ["# Innermost first\n"]

    def observe(self, end: StageEnd) -> None:
        if end.level == "wrapper":
            self._wrappers.append(f"{end.name}: {'wraps the call' if end.has_wrapped else 'not needed'}\n")
            self._write("wrappers.txt", "".join(self._wrappers))
        elif end.level == "dynamo":
            nodes = self._dynamo_snapshots.take(end.graph)
            self._write(f"dynamo/{next(self._dynamo_numbers):02}_{end.name}.txt", _text(nodes, {}))
        else:
            self.add(end)

    def add(self, end: StageEnd) -> None:
        super().add(end)
        self._write(f"{len(self.stages) - 1:02}_{end.name}.txt", _text(self.stages[-1].nodes, self.inputs))

    def write_code(self, is_backward: bool, code: str, origins: dict[str, list[str]]) -> None:
        phase: Phase = "backward" if is_backward else "forward"
        self.generated[phase] = Generated(code, origins)
        self._write(f"inductor_{phase}.py", code)

    def write_failure(self, error: BaseException, traced: fx.Graph) -> None:
        if not self.stages:  # no pass was reached, so there is only Dynamo's graph to show
            self.add(StageEnd("trace", "dynamo", traced, has_failed=True))
        self.error = "".join(traceback.format_exception(error))
        self._write("error.txt", self.error)

    def finish(self) -> None:
        self._write("report.json", self.report.to_json() + "\n")
        with self._tolerating_the_disk():
            write_page(self.folder / "page.html", [self], "/".join(self.folder.parts[-2:]))

    def _write(self, name: str, text: str) -> None:
        with self._tolerating_the_disk():
            (path := self.folder / name).parent.mkdir(exist_ok=True)
            path.write_text(text, "utf-8", "backslashreplace")

    @contextlib.contextmanager
    def _tolerating_the_disk(self) -> Iterator[None]:
        """One rank that stopped for its full disk would leave the others waiting."""
        try:
            yield
        except OSError as error:
            warnings.warn(f"The dump in {self.folder} is incomplete: {error.strerror}.", stacklevel=1)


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


def _text(nodes: tuple[Node, ...], inputs: dict[str, str]) -> str:
    lines, place = [], "unknown"
    for node in nodes:
        if node.source not in (place, "unknown"):
            lines.append(f"\n# {(place := node.source)}")
        lines.append(str(node._replace(arguments=inputs[node.name]) if node.name in inputs else node))
    return "\n".join(lines) + "\n"
