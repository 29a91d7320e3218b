"""What sharding costs: the passes' time, each rank's parameter memory, and collectives per layer."""

import argparse
import json
import math
import multiprocessing
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tpcompile
from tpcompile.api.options import Options
from tpcompile.backend import compile_graph
from tpcompile.compat.compilers import seconds_in_inductor
from tpcompile.testing import families
from tpcompile.tools.demo.model import LanguageModel
from tpcompile.tools.explain.dry_run import dry_run, fake_mesh

FORMAT_VERSION = 1
Row = dict[str, Any]

# From the models' published configurations.
_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "tie_word_embeddings": False}
FULL_SIZE: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT-2": (
        "gpt2",
        dict(
            vocab_size=50257, hidden_size=768, num_attention_heads=12, num_hidden_layers=12, n_positions=1024
        ),
    ),
    "SmolLM2-135M": (
        "llama",
        dict(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_attention_heads=9,
            num_key_value_heads=3,
            num_hidden_layers=30,
        ),
    ),
    "Llama 3 8B": (
        "llama",
        _LLAMA_3
        | dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_hidden_layers=32),
    ),
    "Llama 3 70B": (
        "llama",
        _LLAMA_3
        | dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_hidden_layers=80),
    ),
}
# Layers and a mesh: the usual, ten times the usual, and the limits.
SIZES: list[tuple[int, dict[str, int]]] = [
    (32, {"tp": 8}),
    (320, {"tp": 8}),
    (2, {"tp": 8}),
    (2, {"tp": 80}),
    (2, {"dp": 64, "tp": 8}),
    (2, {"dp": 640, "tp": 8}),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the folder for cost.json")
    parser.add_argument("--only", choices=PARTS, action="append", help="run only this part")
    parser.add_argument(
        "--small", action="store_true", help="one small case of each part, to check that it runs"
    )


def run(arguments: argparse.Namespace) -> int:
    arguments.out.mkdir(parents=True, exist_ok=True)
    document: Row = {"version": FORMAT_VERSION, "torch": torch.__version__, "cores": os.cpu_count()}
    for part in arguments.only or PARTS:
        document[part] = []
        for row in PARTS[part](arguments.small):
            print(part, *(f"{key}={value}" for key, value in row.items()), flush=True)
            document[part].append(row)
            (arguments.out / "cost.json").write_text(json.dumps(document, indent=2) + "\n")
    return 0


def _compile(family: str, layers: int, codegen: str = "eager", **changes: Any) -> tpcompile.Report:
    torch.compiler.reset()
    batch, model = (
        families.batch_for(family),
        families.hugging_face(family, num_hidden_layers=layers, **changes),
    )
    with fake_mesh({"tp": 2}) as mesh:
        tpcompile.parallelize(model, mesh, example_inputs=batch)
        torch.compile(model, backend=compile_graph, fullgraph=True, options={"codegen": codegen})(**batch)
    return tpcompile.reports()[-1]


def _scaling(small: bool) -> Iterator[Row]:
    if not small:
        _compile("llama", 1)  # imports and caches
    for layers in (1,) if small else (2, 8, 80):
        seconds = sum(_compile("llama", layers).pass_seconds.values())
        yield {"layers": layers, "pass_seconds": round(seconds, 2), "per_layer": round(seconds / layers, 3)}


def _sizes(small: bool) -> Iterator[Row]:
    """Each case in a process of its own, so that it has its own peak and finds no layout in a cache."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for layers, sizes in [(1, {"dp": 3, "tp": 2})] if small else SIZES:
        with ProcessPoolExecutor(1, context) as process:
            process.submit(_cost_at, 1, {"tp": 2}).result()  # what torch imports and sets up at first use
            yield process.submit(_cost_at, layers, sizes).result()


def _cost_at(layers: int, sizes: dict[str, int]) -> Row:
    """In CPU seconds, for the demo's model with a head for each rank of `tp` and a row for each replica."""
    torch.compiler.reset()
    heads, batch_axes = sizes["tp"], tuple(name for name in sizes if name != "tp")
    tokens = torch.zeros(math.prod(sizes.values()) // heads, 9, dtype=torch.int64)
    with torch.device("meta"):
        model = LanguageModel(16 * heads, layers, heads, 4, 8 * heads)
    with fake_mesh(sizes) as mesh, mock.patch.object(time, "perf_counter", time.process_time):
        began = time.process_time()
        tpcompile.parallelize(model, mesh, example_inputs=(tokens,))
        planned = time.process_time()
        inputs = (tpcompile.shard(tokens, mesh, (batch_axes, None)),)
        (graph,), _ = dry_run(model, (inputs, {}), Options(codegen="eager"))
    return {
        "layers": layers,
        "mesh": sizes,
        "parallelize_seconds": round(planned - began, 2),
        "compile_seconds": round(time.process_time() - planned, 2),
        "pass_seconds": round(sum(graph.report.pass_seconds.values()), 2),
        "passes": {name: round(seconds, 2) for name, seconds in graph.report.pass_seconds.items()},
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
    }


def _beside_inductor(small: bool) -> Iterator[Row]:
    layers, before = 1 if small else 32, seconds_in_inductor()
    with tempfile.TemporaryDirectory() as cold, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cold):
        ours = sum(_compile("llama", layers, "inductor").pass_seconds.values())
    theirs = seconds_in_inductor() - before
    yield {
        "layers": layers,
        "pass_seconds": round(ours, 2),
        "inductor_seconds": round(theirs, 2),
        "ratio": round(ours / theirs, 3),
    }


def _memory(small: bool) -> Iterator[Row]:
    for name, (family, sizes) in list(FULL_SIZE.items())[: 1 if small else None]:
        for ranks in (2,) if small else (2, 8):
            with torch.device("meta"):
                model = families.hugging_face(family, **sizes)
            with fake_mesh({"tp": ranks}) as mesh:
                tpcompile.parallelize(model, mesh, example_inputs=families.batch_for(family))
            held = sum(parameter.to_local().numel() for parameter in model.parameters())
            ideal = sum(parameter.numel() for parameter in model.parameters()) / ranks
            yield {"model": name, "ranks": ranks, "over_ideal_percent": round(100 * (held / ideal - 1), 2)}


def _collectives(small: bool) -> Iterator[Row]:
    """What a third layer adds to a model of two."""
    for family in ["gpt_neox"] if small else families.FAMILIES:
        reports = [_compile(family, layers, attention="eager") for layers in (2, 3)]
        two, three = (Counter(f"{c.phase} {c.kind}" for c in report.collectives) for report in reports)
        fallbacks = sorted({note.name for note in reports[1].fallbacks})
        yield {"family": family, "per_layer": dict(three - two), "fallbacks": fallbacks}


PARTS: dict[str, Callable[[bool], Iterator[Row]]] = {
    "scaling": _scaling,
    "sizes": _sizes,
    "inductor": _beside_inductor,
    "memory": _memory,
    "collectives": _collectives,
}
