"""What each rank does: one step of the sharded model that records its values. The first rank compares."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.marks import MARK_ATTRIBUTE
from tpcompile.backend import compile_graph
from tpcompile.compat import tree_map_only
from tpcompile.compiler.importing.randomness import is_random
from tpcompile.errors import ShardingError
from tpcompile.tools.loading.calling import is_sharded, shard_model, split_batch
from tpcompile.tools.loading.layers import layer_lists, truncate
from tpcompile.tools.loading.loader import LoadedModel, error_summary, load
from tpcompile.tools.scenario import Scenario

from .conclusion import Conclusion, conclude
from .ops import check_ops
from .results import ModelStep, Results, compare_results
from .watch import Watcher

DEFAULT_LENGTH = 32


@dataclass(frozen=True)
class VerifyJob:
    scenario: Scenario
    options: Mapping[str, Any] = field(default_factory=dict)  # the backend's, with `codegen` eager by default
    dynamic: bool = False
    loss_only: bool = False
    layers: int | None = None  # of a model from a function. A config is shrunk by `config_changes`.
    config_changes: Mapping[str, Any] = field(default_factory=dict)


def verify_on_rank(job: VerifyJob, mesh: DeviceMesh, folder: Path) -> Conclusion | None:
    """Every rank calls this, with a folder that all share. Only the first gets a conclusion."""
    loaded, rank, scenario = _load(job, mesh), dist.get_rank(), job.scenario
    step = ModelStep(loaded.inputs, not scenario.inference, job.loss_only)
    # A function may have used the mesh, so even its unsharded model may communicate, and runs on all ranks.
    reference = copy.deepcopy(loaded.model) if rank == 0 or scenario.is_function else None
    if reference is not None:
        _try_unsharded(reference, step, scenario)
    shard_model(loaded, mesh, scenario)
    watcher, results, without_dropout = _run_sharded(job, loaded.model, step, mesh)
    if rank > 0:
        torch.save(watcher.runs, folder / f"rank{rank}.pt")
    dist.barrier()
    if reference is None:
        return None
    on_any = _on_any_rank if scenario.is_function else bool
    comparison = compare_results(results, reference.eval() if without_dropout else reference, step, on_any)
    if rank > 0:
        return None
    others = {
        peer: torch.load(folder / f"rank{peer}.pt", _device(mesh), weights_only=False, mmap=True)
        for peer in range(1, dist.get_world_size())
    }
    findings = check_ops(watcher.graphs, {0: watcher.runs} | others)
    reports = [watcher.graphs[run.graph].runner.result.report() for run in watcher.runs]
    return conclude(findings, reports, comparison, job.options, without_dropout)


def _run_sharded(
    job: VerifyJob, model: nn.Module, step: ModelStep, mesh: DeviceMesh
) -> tuple[Watcher, Results, bool]:
    """The recorded step, the results to compare, and whether those were computed in `eval()`."""
    buffers, options = [buffer.clone() for buffer in model.buffers()], {"codegen": "eager", **job.options}

    def run(backend: Any) -> Results:
        torch.compiler.reset()
        torch.manual_seed(0)
        for buffer, first in zip(model.buffers(), buffers, strict=True):
            buffer.detach().copy_(first)
        compiled = functools.partial(torch.compile, backend=backend, dynamic=job.dynamic, options=options)
        return step.run(model, compiled, lambda inputs: split_batch(inputs, mesh, job.scenario))

    results = run((watcher := Watcher()).backend)
    # Dropout's masks differ from eager PyTorch's, and Inductor's values cannot be recorded. So run again.
    without_dropout = any(is_random(node) for graph in watcher.graphs for node in graph.nodes)
    if without_dropout:
        model.eval()
    if without_dropout or options["codegen"] == "inductor":
        results = run(compile_graph)
    return watcher, results, without_dropout


def _on_any_rank(holds: bool) -> bool:
    answers = [False] * dist.get_world_size()
    dist.all_gather_object(answers, holds)
    return any(answers)


def _device(mesh: DeviceMesh) -> torch.device:
    return torch.empty(0, device=mesh.device_type).device


def _load(job: VerifyJob, mesh: DeviceMesh) -> LoadedModel:
    model, inputs, plan = load(
        job.scenario, seed=0, mesh=mesh, default_length=DEFAULT_LENGTH, config_changes=job.config_changes
    )
    if is_sharded(model):
        raise ShardingError(
            f"{job.scenario.model} returns a sharded model, and verify needs it unsharded. "
            "Return (model, inputs, plan) instead."
        )
    if job.layers:
        for _, layers in layer_lists(model, lambda layers: len(set(map(type, layers))) == 1):
            truncate(layers, job.layers)

    def moved(x: torch.Tensor) -> torch.Tensor:
        new = x.detach().to(_device(mesh)).requires_grad_(x.requires_grad)
        new.__dict__.update({key: text for key, text in x.__dict__.items() if key == MARK_ATTRIBUTE})
        return new

    return LoadedModel(model.to(_device(mesh)), tree_map_only(torch.Tensor, moved, inputs), plan)


def _try_unsharded(model: nn.Module, step: ModelStep, scenario: Scenario) -> None:
    """So that a mistake in the model is not taken for the compiler's."""
    try:
        step.run(copy.deepcopy(model))
    except ShardingError:
        raise
    except Exception as error:
        summary = error_summary(error, scenario)
        raise ShardingError(f"{scenario.model} fails before it is sharded: {summary}") from error
