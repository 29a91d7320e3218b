"""Finds the longest sequence whose training step fits in a rank's memory, for each way to split it."""

import argparse
import functools
import itertools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from bench.context.model import (
    CONTEXT,
    SEQUENCE,
    SHARDED_CONTEXT,
    TENSOR,
    Sizes,
    add_model_arguments,
    compiled,
    first_rank,
    sizes_from,
    storage_of,
)
from bench.machine import write_results
from bench.resident import MIB
from bench.text import aligned
from tpcompile_cli.values import positive

WAYS = {way.name: way for way in (SEQUENCE, CONTEXT, SHARDED_CONTEXT)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, nargs="+", default=[8])
    parser.add_argument("--mib", type=positive, default=160, help="of memory for each rank (160)")
    parser.add_argument("--unit", type=positive, default=128, help="lengths are multiples of this (128)")
    parser.add_argument(
        "--split", nargs="+", choices=WAYS, default=[CONTEXT.name], help="beside tensor parallelism (context)"
    )
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    sizes, rows = sizes_from(arguments), list[dict[str, Any]]()
    for ranks, way in itertools.product(arguments.ranks, (TENSOR, *map(WAYS.__getitem__, arguments.split))):
        with first_rank(way, sizes, ranks) as model:
            peak_at = functools.cache(
                functools.partial(_peak_at, model, compiled(model, arguments.codegen), sizes)
            )
            length = longest_within(peak_at, arguments.mib * MIB, arguments.unit)
            if not length:
                raise SystemExit(f"bench longest: no sequence fits with the {way.name} split. Raise --mib.")
            if way is TENSOR:
                baseline = length
            row = {"way": way.name, "ranks": ranks, "length": length, "over_tensor": length / baseline}
            rows.append(row | {"peak_bytes": peak_at(length), "weight_bytes": _weight_bytes(model)})
    header = ["Split", "Ranks", "Tokens", "Over tensor", "Peak MiB", "Weights, MiB"]
    print(aligned([header, *map(_cells, rows)]))
    if arguments.json:
        settings = asdict(sizes) | {name: getattr(arguments, name) for name in ("mib", "unit", "codegen")}
        write_results(arguments.json, "cpu", settings=settings, results=rows)
    return 0


def longest_within(peak_at: Callable[[int], int], budget: int, unit: int) -> int:
    """The multiple of `unit` that fits while the next does not, or 0.

    Long steps are slow, and memory is nearly linear in the length. So each guess follows the last two.
    """
    fits, too_long, length = 0, None, unit
    last_length = last_peak = 0
    while too_long is None or too_long - fits > unit:
        peak = peak_at(length)
        fits, too_long = (length, too_long) if peak <= budget else (fits, length)
        slope = (peak - last_peak) / (length - last_length)
        guess = int(length + (budget - peak) / slope) // unit * unit if slope > 0 else 2 * length
        # At short lengths the gradients set the peak, and the slope is far too small.
        most = 4 * length if too_long is None else too_long - unit
        last_length, last_peak, length = length, peak, max(fits + unit, min(guess, most))
    return fits


def allocated_peak(step: Callable[[], object]) -> int:
    """The most bytes that the tensors made in `step` take at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile is not None and profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def _peak_at(model: nn.Module, loss_of: Callable[[Tensor], Tensor], sizes: Sizes, length: int) -> int:
    """Weights, gradients and activations. One graph with a dynamic length serves all lengths."""
    torch._dynamo.mark_dynamic(tokens := sizes.tokens(length), 1)

    def step() -> None:
        loss_of(tokens).backward()
        model.zero_grad()

    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return _weight_bytes(model) + allocated_peak(step)
    except RuntimeError:  # a compile is due, and should not be counted
        step()
        return _weight_bytes(model) + allocated_peak(step)


def _weight_bytes(model: nn.Module) -> int:
    return sum(storage_of(p).nbytes() for p in model.parameters())


def _cells(row: dict[str, Any]) -> list[str]:
    sizes = (f"{row[name] / MIB:.1f}" for name in ("peak_bytes", "weight_bytes"))
    return [row["way"], str(row["ranks"]), f"{row['length']:,}", f"{row['over_tensor']:.2f}x", *sizes]
