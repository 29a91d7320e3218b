"""Each rank's peak resident memory while a model is initialised, saved and loaded. Needs Linux."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tpcompile
from bench import resident
from bench.launcher import run_or_exit
from bench.machine import write_results
from bench.resident import MIB
from tpcompile.testing.families import hugging_face
from tpcompile.tools.local_ranks import RankPlace

SMALL: dict[str, Any] = dict(num_hidden_layers=1)
LARGE: dict[str, Any] = dict(
    hidden_size=1024, intermediate_size=2816, num_attention_heads=16, num_hidden_layers=24, vocab_size=8192
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the folder for memory.json")
    parser.add_argument("--ranks", type=int, default=4, help="CPU processes")
    parser.add_argument("--layers", type=int, default=LARGE["num_hidden_layers"], help="of 43 MiB each")


def run(arguments: argparse.Namespace) -> int:
    arguments.out.mkdir(parents=True, exist_ok=True)
    _on_meta(SMALL)  # imports, which the ranks then inherit
    run_or_exit(functools.partial(_run_rank, arguments), arguments.ranks, "cpu", within=arguments.out)
    return 0


def _run_rank(arguments: argparse.Namespace, place: RankPlace) -> None:
    torch.set_num_threads(1)
    results = measure(place.mesh(), LARGE | {"num_hidden_layers": arguments.layers}, place.folder)
    if dist.get_rank() == 0:
        print(
            f"The model has {results['model_bytes'] / MIB:.0f} MiB, and its largest tensor "
            f"{results['largest_bytes'] / MIB:.0f} MiB. The fullest of {arguments.ranks} ranks:"
        )
        for step, peak in results["peak_bytes"].items():
            print(f"{step:<28}{peak / MIB:>7.0f} MiB {peak / results['model_bytes']:>6.2f} of the model")
        write_results(arguments.out / "memory.json", "cpu", **results)


def measure(mesh: DeviceMesh, sizes: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Peaks include mapped files. The baseline is what a rank holds after these steps with a tiny model."""
    list(_steps(mesh, SMALL, folder / "small"))
    resident.reset_peak()
    idle, peaks = resident.peak(), {}
    for step in _steps(mesh, sizes, folder / "large"):
        peak = torch.tensor(resident.peak() - idle)
        dist.all_reduce(peak, dist.ReduceOp.MAX, mesh.get_group())
        peaks[step] = int(peak)
        resident.reset_peak()
    tensors = [parameter.nbytes for parameter in _on_meta(sizes).parameters()]
    return {
        "ranks": mesh.size(),
        "model_bytes": sum(tensors),
        "largest_bytes": max(tensors),
        "peak_bytes": peaks,
    }


def _steps(mesh: DeviceMesh, sizes: dict[str, Any], folder: Path) -> Iterator[str]:
    model = tpcompile.materialize(tpcompile.parallelize(_on_meta(sizes), mesh))
    yield "initialise"
    model.save_pretrained(folder)
    del model
    yield "save_pretrained"
    tpcompile.materialize(tpcompile.parallelize(_on_meta(sizes), mesh), folder)
    yield "load"
    tpcompile.parallelize(type(_on_meta(sizes)).from_pretrained(folder), mesh)
    yield "from_pretrained, then shard"


def _on_meta(sizes: dict[str, Any]) -> Any:
    with torch.device("meta"):
        return hugging_face("llama", **sizes)
