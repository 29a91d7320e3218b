"""Runs the stages of `pipeline.py`. It owns timing and dumps, so that no stage has to."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from torch import fx

from tpcompile import compat
from tpcompile.api.options import Options
from tpcompile.api.report import Phase, publish
from tpcompile.compat.patches import tracing_dynamic_dtensors
from tpcompile.runtime.mesh import with_placeholder_groups

from . import pipeline
from .cost.machine import MachineFor
from .dynamo.compilation import Compilation, Run, Wrapper
from .ir.program import DTensorInfo, Half, Program, value_of
from .ir.result import CompileResult
from .stage import Level, Observer, Stage, StageEnd

# Entered around each compile of a graph, and before its first stage, so it may add observers.
Watch: TypeAlias = Callable[["PipelineRunner", fx.GraphModule], contextlib.AbstractContextManager[object]]


class PipelineRunner:
    """Compiles one graph, once."""

    program: Program  # from the first stage on the joint graph on

    def __init__(
        self, options: Options, watch: Watch | None = None, machine: MachineFor | None = None
    ) -> None:
        self.options, self.result, self._machine = options, CompileResult(), machine
        self.report_key = object()
        self.observers: list[Observer] = []
        self._watch: Watch = watch or (lambda *_: contextlib.nullcontext())

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None) -> Run:
        # Not a method, since the compiled call keeps it, and would then keep the joint graph.
        recompile = functools.partial(_recompile, self._watch, self._machine)
        compilation = Compilation(module, inputs, self.options, mode, self.result, self.report_key, recompile)
        with self._watch(self, module):
            for stage in self._stages("dynamo"):
                self._run(stage, module, compilation)
            compilation.early_notes = list(self.result.declined)
            return self._lower_and_wrap(compilation)

    def run_joint(self, module: fx.GraphModule, dtensors: DTensorInfo | None = None) -> None:
        inputs = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        fake_mode = compat.detect_fake_mode(inputs) or compat.FakeTensorMode()
        self.program = Program(
            module, self.options, self.result, fake_mode, dtensors or DTensorInfo(), self._machine
        )
        for stage in self._stages("joint"):
            self._run(stage, module, self.program)
        module.recompile()

    def run_half(self, module: fx.GraphModule, is_backward: bool) -> None:
        self.result.has_backward |= is_backward
        half = Half(self.program, module, "backward" if is_backward else "forward")
        for stage in self._stages("half"):
            self._run(stage, module, half, phase=half.phase)
        module.recompile()

    def _lower_and_wrap(self, compilation: Compilation, inside: Wrapper | None = None) -> Run:
        run = self._lower(compilation)
        for stage in itertools.takewhile(lambda stage: stage.run is not inside, self._stages("wrapper")):
            run = self._run(stage, compilation.module, compilation, run)
        compilation.inputs = ()  # real tensors, which a wrapper that keeps `compilation` must not keep alive
        return run

    def _lower(self, compilation: Compilation) -> Run:
        """AOTAutograd calls back for the stages on the joint graph and on its halves."""
        dtensors = compilation.dtensors
        traced = compilation.module, compilation.inputs
        passes = (lambda joint: self.run_joint(joint, dtensors)), self.run_half
        with (
            with_placeholder_groups(),
            tracing_dynamic_dtensors() if dtensors.axes else contextlib.nullcontext(),
        ):
            if self.options.codegen == "eager":
                return compat.compile_op_by_op(*traced, *passes, compat.select_decomp_table())
            return compat.compile_with_inductor(*traced, *passes, compilation.settings)

    def _stages(self, level: Level) -> Iterator[Stage]:
        for stage in pipeline.STAGES:
            if stage.level == level and (stage.when is None or stage.when(self.program)):
                yield stage

    def _run(self, stage: Stage, module: fx.GraphModule, *arguments: Any, phase: Phase | None = None) -> Any:
        name, outcome = f"{stage.name}_{phase}" if phase else stage.name, None
        began = time.perf_counter()
        try:
            outcome = stage.run(*arguments)
            self.result.stage_seconds[name] = time.perf_counter() - began
            return outcome
        finally:
            has_failed = name not in self.result.stage_seconds
            has_wrapped = outcome is not None and outcome is not arguments[-1]
            for observer in self.observers:
                observer(StageEnd(name, stage.level, module.graph, phase, has_failed, has_wrapped))


def _recompile(watch: Watch, machine: MachineFor | None, changed: Compilation, inside: Wrapper) -> Run:
    runner = PipelineRunner(changed.options, watch, machine)
    runner.result.declined += changed.early_notes
    with watch(runner, changed.module):
        run = runner._lower_and_wrap(replace(changed, result=runner.result), inside)
    publish(runner.result.report(), changed.report_key)
    return run
