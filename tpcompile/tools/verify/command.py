"""Runs `tpcompile verify`. Each rank records one step of the sharded model, and the first compares."""

import argparse
import copy
import functools
import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpcompile.api.limits import MAX_PROCESSES
from tpcompile.api.marks import MARK_ATTRIBUTE
from tpcompile.backend import compile_graph
from tpcompile.compat import tree_map_only
from tpcompile.compiler.importing.randomness import is_random
from tpcompile.errors import ShardingError
from tpcompile.integrations.transformers import from_config

from ..loading.calling import is_sharded, layer_lists, shard_model, split_batch, truncate
from ..loading.loader import LoadedModel, error_summary, load
from ..local_ranks import RankKilled, RankPlace, device_type_for, devices_text, run_on_ranks
from ..scenario import Scenario
from .conclusion import Conclusion, conclude
from .ops import check_ops
from .results import ModelStep, Results, compare_results
from .watch import Watcher

# Copies of the weights beyond one for each rank: gradients, recorded values and the unsharded runs.
_COPIES = 12
_OVERLAPS = {"auto": True, "always": "always", "off": False}
DEFAULT_LENGTH = 32


@dataclass(frozen=True)
class VerifyJob:
    scenario: Scenario
    options: Mapping[str, Any] = field(default_factory=dict)  # the backend's, with `codegen` eager by default
    dynamic: bool = False
    loss_only: bool = False
    layers: int | None = None  # of a model from a function. A config is shrunk by `config_changes`.
    config_changes: Mapping[str, Any] = field(default_factory=dict)


def run(arguments: argparse.Namespace) -> int:
    job = _job_of(arguments)
    scenario = job.scenario
    device_type = device_type_for(scenario.ranks)
    devices = devices_text(scenario.ranks, device_type)
    mesh = scenario.mesh_text + f" ({scenario.roles_text})" * bool(scenario.roles_text)
    print(f"Running {scenario.model} unsharded, and on {mesh} on {devices}", flush=True)
    try:
        conclusion = run_on_ranks(functools.partial(_run_rank, job), scenario.ranks, device_type)
    except RankKilled as failure:
        raise RankKilled(f"{failure} Try fewer --layers.") from None
    assert conclusion is not None  # the first rank compares
    print(conclusion.text)
    return 0 if conclusion.agrees else 1


def _run_rank(job: VerifyJob, place: RankPlace) -> Conclusion | None:
    logging.disable(logging.WARNING)  # every rank would repeat torch's warnings
    warnings.simplefilter("ignore")
    return verify_on_rank(job, place.mesh(job.scenario.mesh), place.folder)


def _job_of(arguments: argparse.Namespace) -> VerifyJob:
    scenario = Scenario.from_arguments(arguments)
    if scenario.ranks > MAX_PROCESSES:
        raise ShardingError(
            f"The mesh has {scenario.ranks:,} ranks, and verify starts at most {MAX_PROCESSES} processes. "
            "Shorten the axes that split the batch: 2 ranks on each will do."
        )
    if scenario.batch is None and not scenario.is_function:
        scenario = replace(scenario, batch=2 * scenario.replicas)
    options = {name: getattr(arguments, name) for name in ("kernels", "transport", "codegen")}
    options["overlap"] = _OVERLAPS[arguments.overlap]
    job = VerifyJob(scenario, options, arguments.dynamic, arguments.loss_only)
    if scenario.is_function:
        if arguments.config:
            raise ShardingError("--config changes a Hugging Face config. Edit the function instead.")
        return replace(job, layers=arguments.layers)
    scenario = replace(scenario, dtype=scenario.dtype or "float32")
    return replace(job, scenario=scenario, config_changes=_config_changes(scenario, arguments))


def _config_changes(scenario: Scenario, arguments: argparse.Namespace) -> dict[str, Any]:
    """Refuses a model that, even with them, would not fit in memory."""
    on_meta = functools.partial(load, scenario, default_length=DEFAULT_LENGTH)
    model: Any = on_meta().model
    if changes := from_config.config_changes(model.config, arguments.layers, arguments.config):
        model = on_meta(config_changes=changes).model
    needed = (scenario.ranks + _COPIES) * sum(parameter.nbytes for parameter in model.parameters())
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > available:
        raise ShardingError(
            f"Verifying {scenario.model} takes about {needed / 1e9:,.0f} GB, and this machine "
            f"has {available / 1e9:,.0f} GB. Shrink it, as with --layers 1 --config vocab_size=1024."
        )
    return changes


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

    def run_with(backend: Any) -> Results:
        torch.compiler.reset()
        torch.manual_seed(0)
        for buffer, first in zip(model.buffers(), buffers, strict=True):
            buffer.detach().copy_(first)
        compiled = functools.partial(torch.compile, backend=backend, dynamic=job.dynamic, options=options)
        return step.run(model, compiled, lambda inputs: split_batch(inputs, mesh, job.scenario))

    results = run_with((watcher := Watcher()).backend)
    # Dropout's masks differ from eager PyTorch's, and Inductor's values cannot be recorded. So run again.
    without_dropout = any(is_random(node) for graph in watcher.graphs for node in graph.nodes)
    if without_dropout:
        model.eval()
    if without_dropout or options["codegen"] == "inductor":
        results = run_with(compile_graph)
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
