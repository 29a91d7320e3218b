"""Times a training step of Qwen3-MoE, beside Hugging Face's own parallel plan under Inductor."""

import argparse
import copy
import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import tpcompile
from bench.launcher import run_or_exit
from bench.machine import write_results
from bench.text import aligned
from bench.timing import time_in_turns
from tpcompile.testing.families import hugging_face
from tpcompile.tools.local_ranks import RankPlace, device_type_for
from tpcompile_cli.values import positive

# Each expert is 3/8 as wide as the model, as in Qwen3-30B-A3B.
_SIZES = dict(width=512, layers=2, experts=32, choices=4, vocabulary=4096, batch=4, length=128)
_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "tpcompile, inferred plan": ("tp", {}),
    "tpcompile, expert_parallel on the tensor axis": ("tp", {"expert_parallel": "tp"}),
    "tpcompile, data_parallel and expert_parallel": ("dp", {"data_parallel": "dp", "expert_parallel": "dp"}),
}
_THEIRS = ("all_to_all", "all_reduce")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::addmm_")
_ATTENTION = "aten::_scaled_dot_product"
TOLERANCE = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, default in _SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=str(default))
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=21)
    parser.add_argument("--codegen", choices=["inductor", "eager"], default="inductor", help="for all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results")


def run(arguments: argparse.Namespace) -> int:
    device = device_type_for(arguments.ranks)
    settings = {name: x for name, x in vars(arguments).items() if name not in ("run", "json")}
    with tempfile.TemporaryDirectory() as folder:
        _reference(arguments).save_pretrained(folder)
        results = run_or_exit(functools.partial(_measure, arguments, folder, device), arguments.ranks, device)
    rows = [[name, f"{row['median_ms']:.1f}", _speedup_text(row)] for name, row in results.items()]
    print(aligned([["", "ms", "speedup (quartiles)"], *rows]))
    if arguments.json:
        write_results(arguments.json, device, settings=settings, results=results)
    return 0


def _speedup_text(row: dict[str, Any]) -> str:
    quartiles = " ({:.2f} to {:.2f})".format(*row["quartiles"]) if "quartiles" in row else ""
    return f"{row['speedup']:.2f}x{quartiles}"


def _reference(sizes: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    heads = dict(num_attention_heads=8, num_key_value_heads=2, head_dim=sizes.width // 8)
    experts = dict(num_experts=sizes.experts, num_experts_per_tok=sizes.choices)
    experts["moe_intermediate_size"] = sizes.width * 3 // 8
    shape = dict(hidden_size=sizes.width, num_hidden_layers=sizes.layers, vocab_size=sizes.vocabulary)
    return hugging_face("qwen3_moe", **heads, **experts, **shape)


def _measure(arguments: argparse.Namespace, folder: str, device: str, _: RankPlace) -> dict[str, Any]:
    import transformers

    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(arguments.ranks))
    reference = _reference(arguments).to(device)
    ids = torch.randint(3, arguments.vocabulary, (arguments.batch, arguments.length), device=device)
    batch, steps = {"input_ids": ids, "labels": ids}, {}
    for name, (axis, roles) in _OURS.items():
        mesh = init_device_mesh(device, (arguments.ranks,), mesh_dim_names=(axis,))
        model = tpcompile.parallelize(copy.deepcopy(reference), mesh, example_inputs=batch, **roles)
        steps[name] = _step(model, batch, backend="tpcompile", options={"codegen": arguments.codegen})
    for way in _THEIRS:
        sizes = dict(tp_size=arguments.ranks, ep_size=arguments.ranks, ep_implementation=way)
        config = transformers.distributed.DistributedConfig(**sizes)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
        backend = "inductor" if arguments.codegen == "inductor" else "aot_eager"
        steps[f"Hugging Face, {way}"] = _step(model, batch, backend=backend)
    with torch.no_grad():
        expected = reference(**batch).loss
    for name, step in steps.items():
        if not (error := abs(step().item() / expected.item() - 1)) <= TOLERANCE:
            raise SystemExit(f"bench experts: the loss of {name} differs from one process's by {error:.1e}.")
    samples = time_in_turns(steps, arguments.rounds, device)
    peer = min((x for name, x in samples.items() if name not in _OURS), key=statistics.median)
    results = {name: _summary(own, peer) for name, own in samples.items()}
    if device == "cpu":
        least = min(_seconds_in_products(steps[name]) for name in _OURS)
        limit = {"median_ms": 1e3 * least, "speedup": statistics.median(peer) / least}
        results["limit: the products and attention alone"] = limit
    return results


def _step(model: nn.Module, batch: dict[str, Tensor], **how: Any) -> Callable[[], Tensor]:
    def loss() -> Tensor:
        return model(**batch).loss

    # Dynamo keeps guards by code object, and a contender should not pay for checking another's.
    loss.__code__ = loss.__code__.replace()
    compiled = torch.compile(loss, dynamic=False, **how)

    def step() -> Tensor:
        model.zero_grad()
        (result := compiled()).backward()
        return result

    return step


def _summary(own: list[float], peer: list[float]) -> dict[str, Any]:
    ratios = statistics.quantiles([a / b for a, b in zip(peer, own, strict=True)], n=4, method="inclusive")
    median = statistics.median(own)
    return {"median_ms": 1e3 * median, "speedup": statistics.median(peer) / median, "quartiles": ratios[::2]}


def _seconds_in_products(step: Callable[[], Tensor]) -> float:
    """The median of five steps, averaged over the ranks."""
    samples = []
    for _ in range(5):
        with torch.profiler.profile() as profile:
            step()
        heavy = (x for x in profile.events() if x.name in _PRODUCTS or x.name.startswith(_ATTENTION))
        samples.append(sum(x.self_cpu_time_total for x in heavy) * 1e-6)
    dist.all_reduce(total := torch.tensor(statistics.median(samples)))
    return total.item() / dist.get_world_size()
