"""Runs `tpcompile demo`. Each rank also trains an unsharded copy of the model, to measure the error."""

import argparse
import copy
import functools
import sys
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from tpcompile import Plan, Report, parallelize, plan_of, reports
from tpcompile.backend import compile_graph

from ..local_ranks import RankPlace, device_type_for, devices_text, run_on_ranks
from ..text import counted
from .model import LanguageModel

VOCABULARY, DEPTH, HEAD_SIZE, BATCH, LENGTH = 64, 2, 16, 2, 32
TOLERANCE = 1e-4
PLAN = {
    **{f"blocks.*.{name}": "colwise" for name in ("query", "key", "value", "gate", "up")},
    **{f"blocks.*.{name}": "rowwise" for name in ("out", "down")},
}


def run(arguments: argparse.Namespace) -> int:
    ranks, device_type = arguments.ranks, device_type_for(arguments.ranks)
    print(f"Starting {counted(ranks, 'rank')} on {devices_text(ranks, device_type)}", flush=True)
    run_on_ranks(functools.partial(_train, arguments.steps), ranks, device_type)
    return 0


def _train(steps: int, place: RankPlace) -> None:
    device, ranks, is_first = torch.device(place.device_type), dist.get_world_size(), dist.get_rank() == 0
    torch.manual_seed(0)
    heads = max(4, ranks)
    reference = LanguageModel(VOCABULARY, DEPTH, heads, HEAD_SIZE, hidden=32 * heads).to(device)
    model = parallelize(copy.deepcopy(reference), place.mesh(), PLAN)
    # On CPUs, Inductor needs a C++ compiler, and would take most of the demo's time.
    others = {"transport": "peer"} if device.type == "cuda" else {"codegen": "eager"}
    options: dict[str, Any] = {"kernels": "triton", **others}
    compiled = torch.compile(model, backend=compile_graph, fullgraph=True, options=options)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.2, momentum=0.5) for m in (model, reference)]

    losses, errors = [], []
    progress = tqdm(range(steps), "compiling", disable=not is_first, file=sys.stdout)
    for _ in progress:
        tokens = _counting_sequences().to(device)
        loss, expected = compiled(tokens), reference(tokens)
        for each in (loss, expected):
            each.backward()
        pairs: Any = zip(model.parameters(), reference.parameters(), strict=True)
        gradients = [_error(ours.grad.full_tensor(), theirs.grad) for ours, theirs in pairs]
        errors.append(torch.stack([_error(loss, expected), torch.stack(gradients).max()]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_description(f"training, loss {losses[-1]:.3f}")
    worst = torch.stack(errors).amax(0)
    if is_first:
        _print_summary(plan_of(model), reports()[-1], interpreted=device.type == "cpu")
        print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print(f"Largest relative error against one process: loss {worst[0]:.1e}, gradients {worst[1]:.1e}")
    if not (error := worst.max().item()) <= TOLERANCE:
        raise SystemExit(f"An error of {error:.1e} is above {TOLERANCE:.0e}. Please report this.")


def _counting_sequences() -> torch.Tensor:
    return (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY


def _error(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return ((got - want).norm() / want.norm()).detach()


def _print_summary(plan: Plan, report: Report, interpreted: bool) -> None:
    collectives = Counter(f"{c.kind} of {c.bytes:,} B in {c.phase}" for c in report.collectives)
    kernels = Counter(kernel.name for kernel in report.kernels)
    sections = {
        "\nSplit weights": [f"{name}: {spec}" for name, spec in plan.items() if any(spec)],
        f"Collectives per step, for {DEPTH} layers": [f"{n} x {name}" for name, n in collectives.items()],
        "Triton kernels" + ", interpreted on the CPU" * interpreted: [
            *(f"{n} x {name}" for name, n in kernels.items()),
            *(f"declined {note}" for note in report.declined),
        ],
    }
    for title, lines in sections.items():
        print(title, *lines, sep="\n  ")
