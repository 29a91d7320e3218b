"""What each rank does: one watched step of the sharded model. The first rank then judges it."""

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
from tpcompile.errors import ShardingError
from tpcompile.tools.loading import Loaded, load
from tpcompile.tools.loading.calling import is_sharded, shard_model, split_batch
from tpcompile.tools.loading.loader import summary
from tpcompile.tools.setting import Setting

from .ops import check_ops
from .results import Results, StepResults, compare_results
from .shrinking import drop_layers
from .text import Conclusion, verdict_of
from .watch import Watcher

DEFAULT_LENGTH = 32


@dataclass(frozen=True)
class Trial:
    setting: Setting
    options: Mapping[str, Any] = field(default_factory=dict)  # the backend's, with `codegen` eager by default
    dynamic: bool = False
    loss_only: bool = False
    layers: int | None = None  # of a model from a function. A config is shrunk by `config_changes`.
    config_changes: Mapping[str, Any] = field(default_factory=dict)


def run_trial(trial: Trial, mesh: DeviceMesh, folder: Path) -> Conclusion | None:
    """Every rank calls this, with a folder that all share. The first gets the verdict."""
    loaded, rank, setting = _load(trial, mesh), dist.get_rank(), trial.setting
    step = StepResults((loaded.args, loaded.kwargs), not setting.inference, trial.loss_only)
    # A function was offered the mesh, so its plain model may communicate. Others run on the first rank alone.
    plain = copy.deepcopy(loaded.model) if rank == 0 or setting.is_function else None
    if plain is not None:
        _try_plainly(plain, step, setting)
    shard_model(loaded, mesh, setting)
    watcher, results, without_dropout = _run_sharded(trial, loaded.model, step, mesh)
    if rank > 0:
        torch.save(watcher.runs, folder / f"rank{rank}.pt")
    dist.barrier()
    if plain is None:
        return None
    on_any = _on_any_rank if setting.is_function else bool
    comparison = compare_results(results, plain.eval() if without_dropout else plain, step, on_any)
    if rank > 0:
        return None
    others = {
        peer: torch.load(folder / f"rank{peer}.pt", _device(mesh), weights_only=False, mmap=True)
        for peer in range(1, dist.get_world_size())
    }
    findings = check_ops(watcher.graphs, {0: watcher.runs} | others)
    reports = [watcher.graphs[run.graph].report for run in watcher.runs]
    return verdict_of(findings, reports, comparison, trial.options, without_dropout)


def _run_sharded(
    trial: Trial, model: nn.Module, step: StepResults, mesh: DeviceMesh
) -> tuple[Watcher, Results, bool]:
    """A watched step, the results to compare with the plain model's, and whether those are of `eval()`."""
    buffers, options = [buffer.clone() for buffer in model.buffers()], {"codegen": "eager", **trial.options}

    def run(backend: Any) -> Results:
        torch.compiler.reset()
        torch.manual_seed(0)
        for buffer, first in zip(model.buffers(), buffers, strict=True):
            buffer.detach().copy_(first)
        compiled = functools.partial(torch.compile, backend=backend, dynamic=trial.dynamic, options=options)
        return step.run(model, compiled, lambda inputs: split_batch(inputs, mesh, trial.setting))

    results = run((watcher := Watcher()).backend)
    # Dropout's masks are not those of eager PyTorch, and Inductor's values cannot be watched.
    without_dropout = any(graph.draws for graph in watcher.graphs)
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


def _load(trial: Trial, mesh: DeviceMesh) -> Loaded:
    loaded = load(
        trial.setting, seed=0, mesh=mesh, default_length=DEFAULT_LENGTH, config_changes=trial.config_changes
    )
    if is_sharded(loaded.model):
        raise ShardingError(
            f"{trial.setting.model} returns a sharded model, and verify needs the whole one to compare with. "
            "Return (model, inputs, plan) instead."
        )
    if trial.layers:
        drop_layers(loaded.model, trial.layers)

    def moved(x: torch.Tensor) -> torch.Tensor:
        new = x.detach().to(_device(mesh)).requires_grad_(x.requires_grad)
        new.__dict__.update({key: text for key, text in x.__dict__.items() if key == MARK_ATTRIBUTE})
        return new

    args, kwargs = tree_map_only(torch.Tensor, moved, (loaded.args, loaded.kwargs))
    return Loaded(loaded.model.to(_device(mesh)), args, kwargs, loaded.plan)


def _try_plainly(model: nn.Module, step: StepResults, setting: Setting) -> None:
    """So that a mistake in the model is not taken for the compiler's."""
    try:
        step.run(copy.deepcopy(model))
    except ShardingError:
        raise
    except Exception as error:
        raise ShardingError(
            f"{setting.model} fails before it is sharded: {summary(error, setting)}"
        ) from error
