"""The overlap cost model's forecasts: projected for 8 H100s, or beside measurements on 2 CPU ranks."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import tpcompile
from bench.launcher import run_or_exit
from tpcompile.api.options import Options
from tpcompile.compiler.cost.machine import MachineFor
from tpcompile.tools.demo.model import Block
from tpcompile.tools.explain.dry_run import dry_run, fake_mesh
from tpcompile.tools.explain.hardware import HARDWARE
from tpcompile.tools.explain.totals import Time, totals_of
from tpcompile.tools.local_ranks import RankPlace

PLAN = {
    **{f"*.{name}": "colwise" for name in ("query", "key", "value", "gate", "up")},
    **{f"*.{name}": "rowwise" for name in ("out", "down")},
}
# Width, heads, KV heads, head size and hidden size.
LLAMAS = {"8B": (4096, 32, 8, 128, 14336), "70B": (8192, 64, 8, 128, 28672)}
LLAMA_TOKENS = ((4, 4096), (1, 8192))
CPU_CASES = (((512, 8, 4, 64, 1536), (4, 128)), ((768, 12, 4, 64, 2048), (1, 512)))


class Case(NamedTuple):
    sizes: tuple[int, ...]
    tokens: tuple[int, int]
    depth: int
    sequence_parallel: bool = False


def _forecast(
    model: nn.Module, x: torch.Tensor, overlap: bool | str, machine: MachineFor | None = None
) -> tuple[Time, int]:
    """The forecast for a training step, which is not run, and its number of collectives."""
    options = Options(kernels="torch", transport="process_group", overlap=overlap, codegen="eager")
    calls, _ = dry_run(model, ((x,), {}), options, machine)
    tally = totals_of(calls, fuses=True)
    return tally.time, len(tally.reports[0].collectives)


def _blocks(case: Case, mesh: DeviceMesh, dtype: torch.dtype) -> nn.Module:
    model = nn.Sequential(*(Block(*case.sizes) for _ in range(case.depth))).to(dtype)
    return tpcompile.parallelize(model, mesh, PLAN, sequence_parallel=case.sequence_parallel)


def project(name: str, case: Case, mesh: DeviceMesh, machine: MachineFor | None = None) -> str:
    with torch.device("meta"):
        model = _blocks(case, mesh, torch.bfloat16)
    x = torch.empty(*case.tokens, case.sizes[0], dtype=torch.bfloat16, device="meta", requires_grad=True)
    (serial, few), (ours, many) = (_forecast(model, x, overlap, machine) for overlap in (False, True))
    hidden = (serial.step - ours.step) / (serial.step - serial.compute)
    return (
        f"| {name} | {case.tokens[0]} x {case.tokens[1]} | {'yes' if case.sequence_parallel else 'no'} | "
        f"{many / few:.0f} | {serial.step * 1e3 / case.depth:.2f} | {ours.step * 1e3 / case.depth:.2f} | "
        f"{hidden:.0%} | {serial.step / ours.step:.2f}x | {serial.step / serial.compute:.2f}x |"
    )


def _project_h100(arguments: argparse.Namespace) -> None:
    print("A projection, not a measurement: a Llama 3 block's training step in bf16 on 8 H100s.")
    print(
        "| Model | Tokens | Sequence parallel | Parts | Serial ms | Overlapped ms | Hidden | Gain | Limit |"
    )
    print("|---" * 9 + "|")
    cases = itertools.product(LLAMAS, LLAMA_TOKENS, (False, True))
    with fake_mesh({"tp": 8}) as mesh:
        for name, tokens, sequence_parallel in cases:
            print(
                project(
                    name,
                    Case(LLAMAS[name], tokens, arguments.depth, sequence_parallel),
                    mesh,
                    HARDWARE["h100"].machine,
                ),
                flush=True,
            )


def _training_step(model: nn.Module, x: torch.Tensor, overlap: bool | str) -> Callable[[], float]:
    run = torch.compile(
        model, backend="tpcompile", dynamic=False, options={"transport": "process_group", "overlap": overlap}
    )

    def seconds() -> float:
        model.zero_grad()
        x.grad, gradient = None, torch.ones_like(x)
        dist.barrier()
        began = time.perf_counter()
        run(x).backward(gradient)
        return time.perf_counter() - began

    return seconds


def _compare_on_rank(arguments: argparse.Namespace, place: RankPlace) -> None:
    torch.set_num_threads(1)
    mesh = init_device_mesh(place.device_type, (2,), mesh_dim_names=("tp",))
    rows = [
        "| Width | Tokens | overlap | Collectives | Forecast ms | Measured ms | Error |",
        "|---" * 7 + "|",
    ]
    for sizes, tokens in CPU_CASES[: arguments.cases]:
        torch.manual_seed(0)
        model = _blocks(Case(sizes, tokens, arguments.depth), mesh, torch.float32)
        x = torch.randn(*tokens, sizes[0], requires_grad=True)
        forecasts = {overlap: _forecast(model, x, overlap) for overlap in (False, True)}
        steps = {overlap: _training_step(model, x, overlap) for overlap in forecasts}
        rounds = [[step() for step in steps.values()] for _ in range(arguments.rounds + 2)][2:]
        for (overlap, (forecast, count)), times in zip(
            forecasts.items(), zip(*rounds, strict=True), strict=True
        ):
            measured = statistics.median(times)
            rows.append(
                f"| {sizes[0]} | {tokens[0]} x {tokens[1]} | {overlap} | {count} | "
                f"{forecast.step * 1e3:.0f} | {measured * 1e3:.0f} | {forecast.step / measured - 1:+.0%} |"
            )
    if dist.get_rank() == 0:
        print("\n".join(rows))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", choices=["h100", "cpu"])
    parser.add_argument("--depth", type=int, default=2, help="blocks in the model")
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each CPU variant, interleaved")
    parser.add_argument("--cases", type=int, default=len(CPU_CASES), help="how many of the CPU shapes to run")


def run(arguments: argparse.Namespace) -> int:
    if arguments.target == "h100":
        _project_h100(arguments)
    else:
        run_or_exit(functools.partial(_compare_on_rank, arguments), 2, "cpu")
    return 0
