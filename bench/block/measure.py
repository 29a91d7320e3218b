"""Checks the contenders against one process, and times them in turns."""

import copy
import dataclasses
import functools
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import tpcompile
from bench import resident
from bench.block.contenders import ADOPTED, UNTUNED, Contender, Stack, contenders
from bench.block.roles import loss_of, role_contenders
from bench.block.settings import NO_COMMUNICATION, TENSOR, Settings
from bench.machine import write_results
from bench.timing import time_in_turns

Step = Callable[[], list[Any]]
Row = dict[str, Any]

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}  # of the relative error against fp32
# Enough calls that the ranks' skew after a barrier does not count.
CALLS_PER_SAMPLE = {"training": 3, "token": 50}


def measure(settings: Settings) -> dict[str, dict[str, Row]]:
    """A row for each kind of work and each contender. Runs on every rank."""
    is_tensor = settings.role == TENSOR
    mesh = init_device_mesh(
        settings.device, (settings.ranks,), mesh_dim_names=("tp" if is_tensor else "all",)
    )
    torch.manual_seed(0)
    reference = Stack(settings).to(settings.device, getattr(torch, settings.dtype))
    exact = copy.deepcopy(reference).float()
    models = (contenders if is_tensor else role_contenders)(settings, reference, mesh)
    one_process = Contender(exact, exact if is_tensor else functools.partial(loss_of, exact))
    step_of = _step if is_tensor else _step_of_loss
    steps, results = {}, {}
    for work in settings.work:
        tokens = (settings.batch, settings.length) if work == "training" else (1, 1)
        x = torch.randn(*tokens, settings.width).to(next(reference.parameters()))
        with torch.set_grad_enabled(work == "training"):
            expected = step_of(one_process, x.float())()
            steps[work] = {name: step_of(contender, x) for name, contender in models.items()}
            rows = {name: _check(name, step, expected, settings) for name, step in steps[work].items()}
            calls = CALLS_PER_SAMPLE[work] if is_tensor else 1  # the roles' steps are long
            samples = time_in_turns(steps[work], settings.rounds, settings.device, calls)
        results[work] = {name: _summary(name, samples, settings.baseline) | row for name, row in rows.items()}
    if not is_tensor and (settings.device == "cuda" or sys.platform == "linux"):
        for name, step in steps["training"].items():
            models[name].model.zero_grad()
            results["training"][name]["peak_bytes"] = _peak_bytes(step, settings.device)
    for work in settings.work:  # last, because on a GPU the profiler slows all later launches
        with torch.set_grad_enabled(work == "training"):
            for name, step in steps[work].items():
                results[work][name]["collectives"] = _count_collectives(step)
            if settings.trace:
                _trace(steps[work], Path(settings.trace, f"{work}-rank{dist.get_rank()}.json"))
    return results


def _step(contender: Contender, x: Tensor) -> Step:
    """Returns the output, and in training the gradients too."""
    if not torch.is_grad_enabled():
        return lambda: [contender.forward(x)]
    leaves = [x.detach().requires_grad_(), *contender.model.parameters()]

    def train() -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        output = contender.forward(leaves[0])
        output.square().sum().backward()
        return [output, *(leaf.grad for leaf in leaves)]

    return train


def _step_of_loss(contender: Contender, x: Tensor) -> Step:
    """Returns only the weights' gradients, since a rank of FSDP2 or DDP has a loss of its own."""
    leaves = list(contender.model.parameters())

    def train() -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        contender.forward(x).backward()
        return [leaf.grad for leaf in leaves]

    return train


def _peak_bytes(step: Step, device: str) -> int:
    """The rise during a step, on the fullest rank."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        rise = torch.cuda.max_memory_allocated() - before
    else:
        rise = resident.rise_during(step)
    dist.all_reduce(fullest := torch.tensor(rise, device=device), dist.ReduceOp.MAX)
    return int(fullest)


def _check(name: str, step: Step, expected: list[Tensor], settings: Settings) -> Row:
    earlier = len(tpcompile.reports())
    results = step()
    if name == NO_COMMUNICATION:  # its partial sums are never reduced, so its results differ
        return {}
    full = (x.full_tensor() if isinstance(x, DTensor) else x for x in results)
    errors = [(got - want).norm() / want.norm() for got, want in zip(full, expected, strict=True)]
    if not (error := torch.stack(errors).max().item()) <= TOLERANCES[settings.dtype]:
        raise SystemExit(f"bench block: {name} differs from one process by {error:.1e}.")
    notes = [str(note) for report in tpcompile.reports()[earlier:] for note in report.fallbacks]
    return {"error": error, "fallbacks": notes}


def _count_collectives(step: Step) -> dict[str, int]:
    with torch.profiler.profile() as profile:
        step()
    names = (event.name for event in profile.events())
    return dict(Counter(x for x in names if x.startswith(("c10d::", "tpcompile_peer::")) and "wait" not in x))


def _summary(name: str, samples: dict[str, list[float]], baseline: str) -> Row:
    own, peer, alone = (statistics.median(samples[each]) for each in (name, baseline, NO_COMMUNICATION))
    row = {
        "median_ms": 1e3 * own,
        "quartiles_ms": [1e3 * x for x in _quartiles(samples[name])],
        **_speedup(samples[name], samples[baseline]),
        "hidden": (peer - own) / (peer - alone) if peer > alone else None,
    }
    if name.startswith(ADOPTED):
        row["over_untuned"] = _speedup(samples[name], samples[UNTUNED])
    return row


def _speedup(own: list[float], other: list[float]) -> Row:
    return {
        "speedup": statistics.median(other) / statistics.median(own),
        "speedup_quartiles": _quartiles([a / b for a, b in zip(other, own, strict=True)]),
    }


def _quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")[::2]


def _speedup_text(row: Row) -> str:
    return "{:.2f}x ({:.2f} to {:.2f})".format(row["speedup"], *row["speedup_quartiles"])


def _peak_text(own: int, baseline: int) -> str:
    ratio = f", {own / baseline:.2f}x the baseline's" if baseline else ""
    return f"a step's peak is {own / resident.MIB:.0f} MiB{ratio}"


def _trace(steps: dict[str, Step], path: Path) -> None:
    with torch.profiler.profile() as profile:
        for name, step in steps.items():
            dist.barrier()
            for _ in range(3):
                with torch.profiler.record_function(name):
                    step()
    path.parent.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(path))


def publish(settings: Settings, results: dict[str, dict[str, Row]]) -> None:
    for work, rows in results.items():
        print(f"\n{work:<58}{'ms':>9}{'speedup (quartiles)':>24}{'hidden':>8}{'collectives':>13}{'error':>9}")
        for name, row in rows.items():
            hidden = "" if row["hidden"] is None else f"{row['hidden']:.0%}"
            checks = f"{sum(row['collectives'].values()):>13}{row['error']:>9.0e}" if "error" in row else ""
            print(f"{name:<58}{row['median_ms']:>9.2f}{_speedup_text(row):>24}{hidden:>8}{checks}")
            if "over_untuned" in row:
                print(f"  {_speedup_text(row['over_untuned'])} over {UNTUNED}, which is the same model")
            if "peak_bytes" in row:
                print(f"  {_peak_text(row['peak_bytes'], rows[settings.baseline]['peak_bytes'])}")
            for note in row.get("fallbacks", ()):
                print(f"  {note}")
    if settings.role != TENSOR and settings.device == "cpu" and sys.platform == "linux":
        print(
            f"The peaks leave out {resident.shared() / resident.MIB:.0f} MiB of shared memory, which stays."
        )
    if settings.json:
        write_results(
            Path(settings.json), settings.device, settings=dataclasses.asdict(settings), results=results
        )
