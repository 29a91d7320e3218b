"""Times optimizer steps and gradient clipping on sharded parameters, beside plain DTensors."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import tpcompile
from bench.launcher import run_or_exit
from bench.text import aligned
from bench.timing import time_in_turns
from tpcompile.testing.families import batch_for, hugging_face
from tpcompile.tools.local_ranks import RankPlace, device_type_for
from tpcompile_cli.values import positive

Parameters = list[nn.Parameter]
_WORK: dict[str, Callable[[Parameters], Callable[[], Any]]] = {
    "SGD with momentum": lambda ps: torch.optim.SGD(ps, 1e-3, 0.9, foreach=False).step,
    "AdamW": lambda ps: torch.optim.AdamW(ps, foreach=False).step,
    "AdamW, foreach": lambda ps: torch.optim.AdamW(ps, foreach=True).step,
    "AdamW, fused": lambda ps: torch.optim.AdamW(ps, fused=True).step,
    "clip_grad_norm_": lambda ps: lambda: nn.utils.clip_grad_norm_(ps, 1.0),
    "clip_grad_value_": lambda ps: lambda: nn.utils.clip_grad_value_(ps, 1.0),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--layers", type=positive, default=12, help="of a Llama")
    parser.add_argument("--widths", type=positive, nargs="+", default=[32, 512], help="multiples of 16")
    parser.add_argument("--rounds", type=positive, default=21)


def run(arguments: argparse.Namespace) -> int:
    hugging_face("llama")  # imports, which forked ranks then inherit
    device = device_type_for(arguments.ranks)
    rows = run_or_exit(functools.partial(_run_rank, arguments), arguments.ranks, device)
    print(aligned([["Width", "Work", "DTensor, ms", "tpcompile, ms", "Speed-up"], *rows]))
    return 0


def _run_rank(arguments: argparse.Namespace, place: RankPlace) -> list[list[str]]:
    torch.set_num_threads(1)
    mesh, rows = place.mesh(), []
    for width in arguments.widths:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 4}
        model = hugging_face("llama", num_hidden_layers=arguments.layers, **sizes)
        ours = list(tpcompile.parallelize(model, mesh, example_inputs=batch_for("llama")).parameters())
        sides = {"theirs": [nn.Parameter(_plain_copy(p)) for p in ours], "ours": ours}
        prepare = functools.partial(_set_gradients, sides)
        for name, make in _WORK.items():
            steps = {side: make(parameters) for side, parameters in sides.items()}
            samples = time_in_turns(steps, arguments.rounds, place.device_type, prepare=prepare)
            plain, own = map(statistics.median, samples.values())
            rows.append([str(width), name, f"{plain * 1e3:.2f}", f"{own * 1e3:.2f}", f"{plain / own:.2f}x"])
    return rows


def _set_gradients(sides: dict[str, Parameters], side: str) -> None:
    """New ones in each round, as after a backward."""
    for p in sides[side]:
        p.grad = _plain_copy(p)


def _plain_copy(p: Any) -> DTensor:
    local = p.detach().to_local().clone()
    return DTensor.from_local(local, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())
