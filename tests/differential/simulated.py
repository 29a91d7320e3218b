"""Compiles a program with the real passes, and runs all its ranks in one process."""

import functools
import json
from unittest import mock

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from tpcompile import compat
from tpcompile.api.options import Options
from tpcompile.compat.compilers import _staging
from tpcompile.compiler import pipeline
from tpcompile.compiler.fusion.fuser import Fuser
from tpcompile.compiler.runner import PipelineRunner
from tpcompile.shards import Rank

from .annotations import Annotator
from .direct import run_directly
from .lockstep import interpret, run_in_lockstep
from .reference import references
from .tracing import Joint

STAGE_NAMES = [stage.name for stage in pipeline.STAGES]


def simulate(program):
    """Fails unless each rank computes what one process does. Returns the first rank's report."""
    annotators = [Annotator(program, rank) for rank in range(program.size)]
    members = {x.group.name: json.loads(x.group.name) for each in annotators for x in each.lines.values()}
    # Few programs have anything to fuse, but on a GPU the fusions look at every graph.
    options = Options(kernels="triton", transport="process_group", overlap=program.overlap, codegen="eager")
    apart, compiled = program.apart or _has_shards_of_nothing(references(program)[0]), {}

    def compiled_for(rank, reference):
        owner = rank if apart else program.recorded
        if owner not in compiled or not compiled[owner].joint.holds_at(reference.lengths):
            # These ranks compile one after another and have no store, so no vote can pass.
            with _use_lazy_graph_module(True), mock.patch.object(Fuser, "all_vote", return_value=False):
                compiled[owner] = (_Own if apart else _Shared)(reference, annotators[owner], options)
        return compiled[owner]

    for reference in references(program):
        runs = [_run(compiled_for(rank, reference), reference, each) for rank, each in enumerate(annotators)]
        with torch.no_grad():
            for results, each in zip(run_in_lockstep(runs, members), annotators, strict=True):
                reference.assert_matches(results, each.place)
    return next(iter(compiled.values())).result.report()


def _has_shards_of_nothing(reference):
    """Only a rank's own graph has the shape of its shard of a tensor without elements."""
    return any(not x.numel() and reference.spec_of(name) for name, x in reference.results.items())


def _run(compiled, reference, annotator):
    program, place = reference.program, annotator.place
    inputs = {
        name: program.shard(x, program.inputs[name].spec, place) for name, x in reference.inputs.items()
    }
    tangents = [program.shard(x, reference.spec_of(name), place) for name, x in reference.tangents.items()]
    given = [*reference.lengths.values(), *inputs.values()]
    results = yield from compiled.run(given, tangents, annotator, reference.lengths)
    written = {f"input {name}": inputs[name] for name in compiled.joint.written}
    return dict(zip(compiled.joint.results, results, strict=True)) | written


class _Own:
    """A rank compiles as a real one does: on fake tensors, with its own plan, and cut in two by PyTorch."""

    def __init__(self, reference, annotator, options):
        self.joint, runner = Joint(reference, annotator, fake=True), PipelineRunner(options)
        runner.run_joint(self.joint.module)
        self.halves, self.result = [self.joint.module], runner.result
        self.count = sum(not name.startswith("gradient") for name in self.joint.results)
        if self.count < len(self.joint.results):
            with _staging():
                self.halves = min_cut_rematerialization_partition(
                    self.joint.module, (), num_fwd_outputs=self.count
                )
        for is_backward, half in enumerate(self.halves):
            runner.run_half(half, bool(is_backward))

    def run(self, given, tangents, annotator, lengths):
        if len(self.halves) == 1:
            return (yield from interpret(self.halves[0], given + tangents))
        made = yield from interpret(self.halves[0], given)
        saved = sorted(made[self.count :], key=torch.is_tensor)  # backward takes the sizes first
        return [*made[: self.count], *(yield from interpret(self.halves[1], saved + tangents))]


class _Shared:
    """One rank compiles, up to `localize`. The others run the sharded graph that this pass was given."""

    def __init__(self, reference, annotator, options):
        self.joint = Joint(reference, annotator, fake=bool(reference.lengths))
        runner = PipelineRunner(options)
        self.annotator, self.result = annotator, runner.result
        runner.observers.append(self._keep_sharded_graph)
        # The last stages prepare for the partitioner, which this graph never meets.
        stages = mock.patch.object(pipeline, "STAGES", pipeline.STAGES[: STAGE_NAMES.index("fuse") + 1])
        with stages, mock.patch.object(compat, "detect_fake_mode", return_value=self.joint.mode):
            runner.run_joint(self.joint.module)
        self.program = runner.program

    def _keep_sharded_graph(self, end):
        if end.name == "verify_layouts":
            self.sharded = end.graph

    def run(self, given, tangents, annotator, lengths):
        if annotator is self.annotator or not self.program.mesh.axes:
            return interpret(self.joint.module, given + tangents)
        lines = {axis: annotator.lines[axis.name] for axis in self.program.mesh.axes}
        size = functools.partial(self.joint.size_at, lengths) if lengths else int
        rank = Rank({axis: line.index for axis, line in lines.items()}, size)
        groups = {axis: line.group for axis, line in lines.items()}
        return run_directly(self.sharded, self.joint.root, given + tangents, rank, groups)
