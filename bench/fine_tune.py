"""Fine-tunes a real checkpoint on several ranks and in one process, and compares the two loss curves."""

import argparse
import functools
import math
import random
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

import tpcompile
from bench.launcher import run_or_exit
from bench.machine import write_results
from bench.text import aligned
from tpcompile.tools.local_ranks import RankPlace, device_type_for
from tpcompile_cli.values import positive

TOLERANCE = 1e-3  # of each step's loss, relative
_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--text", type=Path, help="a file to train on (Python's language reference)")
    for name, default in dict(steps=200, batch=1, length=32, ranks=2).items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{default}")
    parser.add_argument("--learning-rate", type=float, default=5e-5, help="of AdamW (5e-5)")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--codegen", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write both curves")


def run(arguments: argparse.Namespace) -> int:
    batches, device_type = _batches(arguments), device_type_for(arguments.ranks)
    on_rank = functools.partial(_train_sharded, arguments, batches)
    sharded = run_or_exit(on_rank, arguments.ranks, device_type)
    model = _load(arguments.model, device_type)
    reference = train(
        model, torch.tensor(batches, device=device_type), arguments.learning_rate, "one process"
    )
    if arguments.json:
        settings = {name: value for name, value in vars(arguments).items() if name not in ("run", "json")}
        write_results(arguments.json, device_type, settings=settings, sharded=sharded, one_process=reference)
    print(_table(sharded, reference))
    worst = largest_difference(sharded, reference)
    print(f"The losses of a step differ by {worst:.1e} at most, relative. {TOLERANCE:.0e} is allowed.")
    return 0 if worst <= TOLERANCE else 1


def train(model: Any, batches: torch.Tensor, learning_rate: float, title: str | None = None) -> list[float]:
    """Each step's loss. With a title, it shows its progress on a terminal."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), learning_rate, fused=True), []
    for tokens in tqdm(batches, title, disable=None if title else True):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def largest_difference(losses: list[float], expected: list[float]) -> float:
    """NaN if any loss is."""
    ours, theirs = torch.tensor([losses, expected], dtype=torch.float64)
    return ((ours - theirs) / theirs).abs().max().item()


def _train_sharded(arguments: argparse.Namespace, tokens: list[Any], place: RankPlace) -> list[float]:
    batches = torch.tensor(tokens, device=place.device_type)
    model = tpcompile.parallelize(
        _load(arguments.model, place.device_type),
        place.mesh(),
        example_inputs={"input_ids": batches[0], "labels": batches[0], "use_cache": False},
        sequence_parallel=arguments.sequence_parallel,
    )
    compiled = torch.compile(model, backend="tpcompile", options={"codegen": arguments.codegen})
    if is_first := dist.get_rank() == 0:
        split = sum(p.numel() for p in model.parameters() if p.to_local().shape != p.shape)
        print(f"{split:,} of {model.num_parameters():,} weights are split.", flush=True)
    return train(compiled, batches, arguments.learning_rate, "sharded" if is_first else None)


def _load(name: str, device_type: str) -> Any:
    """Without dropout, whose masks under tpcompile are not those of eager PyTorch."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device_type).eval()
    model.loss_type = "ForCausalLM"  # GPT-2 logs a warning without it, which breaks the graph
    return model


def _batches(arguments: argparse.Namespace) -> list[list[list[int]]]:
    """`[steps, batch, length]`. No passage comes twice, so the loss cannot fall by memorising."""
    from transformers import AutoTokenizer

    # Every Python has these pages of its manual, by the Python Software Foundation and under its licence.
    text = arguments.text.read_text("utf-8") if arguments.text else "\n\n".join(topics.values())
    paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer("\n".join(paragraphs), verbose=False).input_ids
    passages, needed = len(tokens) // arguments.length, arguments.steps * arguments.batch
    if passages < needed:
        raise SystemExit(
            f"bench fine-tune: the text has {len(tokens):,} tokens, and {needed * arguments.length:,} are "
            "needed. Give a longer --text, or fewer --steps."
        )
    starts = (arguments.length * i for i in random.Random(0).sample(range(passages), needed))
    rows = [tokens[start : start + arguments.length] for start in starts]
    return [rows[i : i + arguments.batch] for i in range(0, needed, arguments.batch)]


def _table(sharded: list[float], reference: list[float]) -> str:
    rows = [["Steps", "Mean loss, sharded", "One process", "Largest difference"]]
    size = math.ceil(len(reference) / _ROWS)
    for start in range(0, len(reference), size):
        ours, theirs = sharded[start : start + size], reference[start : start + size]
        means, worst = (f"{fmean(losses):.6f}" for losses in (ours, theirs)), largest_difference(ours, theirs)
        rows.append([f"{start + 1} to {start + len(ours)}", *means, f"{worst:.1e}"])
    return aligned(rows)
