"""Times optimizer steps and gradient clipping on sharded parameters, beside plain DTensors."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import tpcompile
from bench.launcher import run_or_exit
from bench.text import aligned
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
    rows = run_or_exit(functools.partial(_run_rank, arguments, device), arguments.ranks, device)
    print(aligned([["Width", "Work", "DTensor, ms", "tpcompile, ms", "Speed-up"], *rows]))
    return 0


def _run_rank(arguments: argparse.Namespace, device: str, site: RankPlace) -> list[list[str]]:
    torch.set_num_threads(1)
    mesh, rows = init_device_mesh(device, (arguments.ranks,), mesh_dim_names=("tp",)), []
    for width in arguments.widths:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 4}
        model = hugging_face("llama", num_hidden_layers=arguments.layers, **sizes)
        ours = list(tpcompile.parallelize(model, mesh, example_inputs=batch_for("llama")).parameters())
        theirs = [nn.Parameter(_plain_copy(p)) for p in ours]
        for name, make in _WORK.items():
            peer, own = _time_in_turns([(ps, make(ps)) for ps in (theirs, ours)], arguments.rounds, device)
            rows.append([str(width), name, f"{peer * 1e3:.2f}", f"{own * 1e3:.2f}", f"{peer / own:.2f}x"])
    return rows


def _plain_copy(p: Any) -> DTensor:
    local = p.detach().to_local().clone()
    return DTensor.from_local(local, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())


def _time_in_turns(
    field: list[tuple[Parameters, Callable[[], Any]]], rounds: int, device: str
) -> list[float]:
    """Median seconds, with gradients that are new in each round, as they are after a backward."""
    samples: list[list[float]] = [[] for _ in field]
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(rounds + 1):
        for (parameters, step), seconds in zip(field, samples, strict=True):
            for p in parameters:
                p.grad = _plain_copy(p)
            dist.barrier()
            synchronize()
            began = time.perf_counter()
            step()
            synchronize()
            seconds.append(time.perf_counter() - began)
    return [statistics.median(seconds[1:]) for seconds in samples]
