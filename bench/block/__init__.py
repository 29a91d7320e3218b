"""Times Transformer blocks on real ranks, beside tuned DTensor, FSDP2 or DDP, and with no communication."""

import argparse
import dataclasses
import os

import torch

from bench.block.launch import launch
from bench.block.settings import BASELINES, CHECKS, OVERLAPS, TENSOR, WORKS, Settings
from tpcompile_cli.values import positive

_SIZES = dict(width=512, heads=8, kv_heads=4, hidden=1536, layers=2, batch=4, length=128)
_SIZES_BY_ROLE = {
    "fully_shard": dict(layers=4, batch=8),
    "data_parallel": dict(layers=4, batch=8),
    "context_parallel": dict(layers=4, batch=2, length=512),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--role", choices=BASELINES, default=TENSOR, help=f"of the mesh's axis ({TENSOR})")
    shape = parser.add_argument_group("shape")
    for name, default in _SIZES.items():
        others = "".join(f", {x[name]} for {role}" for role, x in _SIZES_BY_ROLE.items() if name in x)
        shape.add_argument("--" + name.replace("_", "-"), type=positive, help=f"{default}{others}")
    shape.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="bfloat16 on GPUs")

    ours = parser.add_argument_group("tpcompile's options; each combination is timed")
    ours.add_argument("--transport", nargs="+", choices=["auto", "peer", "process_group"])
    ours.add_argument("--overlap", nargs="+", choices=OVERLAPS, default=["true"])
    ours.add_argument("--checks", nargs="+", choices=CHECKS, default=["true"])
    ours.add_argument("--sequence-parallel", action="store_true")
    ours.add_argument("--kernels", choices=["auto", "triton", "torch"], default="auto")
    ours.add_argument(
        "--codegen", choices=["inductor", "eager"], default="inductor", help="for the baselines too"
    )

    parser.add_argument(
        "--dtensor",
        action="store_true",
        help="also time the untuned parallelize_module model, compiled by tpcompile and by Inductor",
    )
    parser.add_argument("--work", nargs="+", choices=WORKS)
    parser.add_argument("--ranks", type=positive, default=2, help="to start here; torchrun sets its own")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="GPUs if each rank can have one")
    parser.add_argument("--threads", type=positive, default=1, help="for each CPU rank")
    parser.add_argument("--rounds", type=positive, default=30)
    parser.add_argument(
        "--link",
        nargs="?",
        const="1gbit",
        metavar="RATE",
        help="run the process group over a loopback link of this rate (1gbit), in a new network namespace",
    )
    parser.add_argument("--trace", metavar="FOLDER", help="write a profiler trace of each work and rank")
    parser.add_argument("--json", metavar="FILE", help="write the results")


def run(arguments: argparse.Namespace) -> int:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)}
    for name, default in (_SIZES | _SIZES_BY_ROLE.get(arguments.role, {})).items():
        given[name] = given[name] or default
    given["work"] = arguments.work or (list(WORKS) if arguments.role == TENSOR else ["training"])
    given["ranks"] = int(os.environ.get("WORLD_SIZE", arguments.ranks))
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", given["ranks"]))
    given["device"] = arguments.device or ("cuda" if has_gpus and not arguments.link else "cpu")
    given["dtype"] = arguments.dtype or ("bfloat16" if given["device"] == "cuda" else "float32")
    given["transport"] = arguments.transport or ["process_group" if arguments.link else "auto"]
    settings = Settings(**given)
    if problem := settings.problem():
        raise SystemExit(f"bench block: {problem}.")
    return launch(settings)
