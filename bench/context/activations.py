"""Counts the bytes that a rank keeps for backward under sequence and context parallelism."""

import argparse
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

import tpcompile
from bench.context.model import (
    CONTEXT,
    SEQUENCE,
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

TARGET = 1.15  # times an equal share of what one process keeps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, nargs="+", default=[2, 4, 8])
    parser.add_argument("--length", type=positive, default=2048)
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    sizes, rows = sizes_from(arguments), list[dict[str, Any]]()
    tokens = sizes.tokens(arguments.length)
    # One KV head is too few for any ranks to exchange heads.
    for each, ways in ((sizes, (SEQUENCE, CONTEXT)), (replace(sizes, kv_heads=1), (CONTEXT,))):
        alone = kept_bytes(each.model(), tokens, arguments.codegen)
        for way, ranks in ((way, ranks) for way in ways for ranks in arguments.ranks):
            with first_rank(way, each, ranks) as model:
                kept = kept_bytes(model, tokens, arguments.codegen)
            row = {"way": way.name, "kv_heads": each.kv_heads, "ranks": ranks, "sends": _kinds_sent()}
            rows.append(row | {"kept_bytes": kept, "one_process_bytes": alone, "share": kept * ranks / alone})
    header = ["Split", "KV heads", "Ranks", "Forward sends", "MiB", "Of an equal share", f"Within {TARGET}x"]
    print(aligned([header, *map(_cells, rows)]))
    if arguments.json:
        settings = asdict(sizes) | {"length": arguments.length, "codegen": arguments.codegen}
        write_results(arguments.json, "cpu", settings=settings, results=rows)
    return 0


def kept_bytes(model: nn.Module, tokens: Tensor, codegen: str) -> int:
    """Of the storages that autograd saves, other than the rank's weights. A view keeps all of its base."""
    saved: list[Tensor] = []
    loss_of = compiled(model, codegen)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda x: x):
        loss_of(tokens)
    sizes = {storage.data_ptr(): storage.nbytes() for storage in map(storage_of, saved)}
    weights = {storage_of(p).data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def _kinds_sent() -> list[str]:
    return sorted({x.kind for x in tpcompile.reports()[-1].collectives if x.phase == "forward"})


def _cells(row: dict[str, Any]) -> list[str]:
    facts = [row["way"], str(row["kv_heads"]), str(row["ranks"]), " ".join(row["sends"])]
    verdict = "met" if row["share"] <= TARGET else "missed"
    return [*facts, f"{row['kept_bytes'] / MIB:.1f}", f"{row['share']:.2f}x", verdict]
