"""Runs many steps of changing lengths, and checks that memory, descriptors and compiles stay flat."""

import argparse
import functools
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import tpcompile
from bench.footprint import Footprint, footprint, leaks
from bench.launcher import run_or_exit
from bench.machine import write_results
from bench.text import aligned
from tpcompile.testing.families import batch_for, hugging_face
from tpcompile.tools.local_ranks import RankPlace, device_type_for
from tpcompile_cli.values import positive

SHORTEST, WARM_UP, SAMPLES = 5, 50, 5
_FAMILY, _BATCH, _NEW_TOKENS = "llama", 2, 3

Step = Callable[[int], object]  # given a length
History = dict[int, Footprint]  # by the number of steps made


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", nargs="+", choices=_WORKS, default=list(_WORKS))
    parser.add_argument("--steps", type=positive, default=2000, help=f"after {WARM_UP} to warm up (2000)")
    parser.add_argument("--longest", type=positive, default=256, help="tokens in a sequence (256)")
    parser.add_argument("--layers", type=positive, default=1, help="of a small Llama (1)")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--transport", choices=["auto", "peer", "process_group"], default="auto")
    parser.add_argument("--kernels", choices=["auto", "triton", "torch"], default="auto")
    parser.add_argument("--codegen", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every rank's samples")


def run(arguments: argparse.Namespace) -> int:
    if arguments.longest <= SHORTEST:
        raise SystemExit(f"bench soak: --longest must be above {SHORTEST}.")
    device_type, results, is_flat = device_type_for(arguments.ranks), {}, True
    # PyTorch's record of its last 2,000 collectives would look like a leak of 1 KB for each.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    with torch.device("meta"):
        hugging_face(_FAMILY)  # imports, which forked ranks then inherit
    for work in arguments.work:
        by_rank = run_or_exit(functools.partial(_run_rank, arguments, work), arguments.ranks, device_type)
        results[work] = [[{"step": n} | x._asdict() for n, x in history.items()] for history in by_rank]
        print(f"{work.capitalize()}, the most that a rank holds:\n{_table(by_rank)}")
        grown = {rank: found for rank, history in enumerate(by_rank) if (found := leaks_in(history))}
        print(f"It grew, by rank: {grown}\n" if grown else "It is flat on every rank.\n", flush=True)
        is_flat &= not grown
    if arguments.json:
        settings = {name: value for name, value in vars(arguments).items() if name not in ("run", "json")}
        write_results(arguments.json, device_type, settings=settings, results=results)
    return 0 if is_flat else 1


def soak(step: Step, steps: int, longest: int, samples: int = SAMPLES) -> History:
    """All ranks draw the same lengths. Most are new after the warm-up, so a cache by length would show."""
    lengths = random.Random(0)
    step(longest)  # so that buffers which libraries keep have their full size
    for _ in range(WARM_UP - 1):
        step(lengths.randint(SHORTEST, longest))
    history, sampled = {0: footprint()}, {steps * i // samples for i in range(samples + 1)}
    for done in range(1, steps + 1):
        step(lengths.randint(SHORTEST, longest))
        if done in sampled:
            history[done] = footprint()
    return history


def leaks_in(history: History) -> dict[str, int]:
    """Python's free lists take some hundred steps to fill, so its blocks are counted from the middle on."""
    last = max(history)
    middle = max(step for step in history if step <= last // 2)
    first = history[0]._replace(python_blocks=history[middle].python_blocks)
    return leaks(first, history[last], last)


def _run_rank(arguments: argparse.Namespace, work: str, place: RankPlace) -> list[History]:
    torch.manual_seed(0)
    model = hugging_face(_FAMILY, num_hidden_layers=arguments.layers).to(place.device_type)
    tpcompile.parallelize(model, place.mesh(), sequence_parallel=arguments.sequence_parallel)
    options = {name: getattr(arguments, name) for name in ("transport", "kernels", "codegen")}
    # Without `fullgraph`, Dynamo would silently stop at its recompile limit, and the count would look flat.
    model.forward = torch.compile(model.forward, backend="tpcompile", fullgraph=True, options=options)
    by_rank: list[Any] = [None] * arguments.ranks
    dist.all_gather_object(by_rank, soak(_WORKS[work](model), arguments.steps, arguments.longest))
    return by_rank


def _training(model: Any) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(length: int) -> None:
        tokens = batch_for(_FAMILY, _BATCH, length)["input_ids"].to(model.device)
        model(input_ids=tokens, labels=tokens.clone()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _generation(model: Any) -> Step:
    def step(length: int) -> None:
        prompt = batch_for(_FAMILY, _BATCH, length)["input_ids"].to(model.device)
        model.generate(prompt, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, use_cache=True)

    return step


_WORKS = {"training": _training, "generation": _generation}


def _table(by_rank: list[History]) -> str:
    rows = [["Step", *(name.replace("_", " ").capitalize() for name in Footprint._fields)]]
    for step in by_rank[0]:
        most = map(max, zip(*(history[step] for history in by_rank), strict=True))
        rows.append([f"{figure:,}" for figure in (step, *most)])
    return aligned(rows)
