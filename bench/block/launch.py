"""Starts the ranks, or joins those of torchrun."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from bench.block.settings import Settings

# Runs inside the new namespace, whose only device is its own loopback. $0 is the rate.
_THROTTLE = """
ip link set lo mtu 9000 up && tc qdisc add dev lo root tbf rate "$0" burst 256kb latency 200ms && exec "$@"
"""
_START = "import sys; from bench.block.launch import start_from_json; sys.exit(start_from_json(sys.argv[1]))"


def launch(settings: Settings) -> int:
    if settings.link:
        return _start_behind_link(settings, settings.link)
    if "RANK" in os.environ:
        _run_rank(int(os.environ["RANK"]), settings, "env://")
        return 0
    return _start(settings)


def _start_behind_link(settings: Settings, rate: str) -> int:
    if "RANK" in os.environ or settings.device != "cpu":
        raise SystemExit("bench block: --link starts its own CPU ranks. Run it without torchrun or GPUs.")
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool, path=path)]:
        raise SystemExit(f"bench block: --link needs {' and '.join(missing)}, from util-linux and iproute2.")
    unshare = ["unshare", "--net"] + ["--user", "--map-root-user"] * (os.geteuid() != 0)
    start = [sys.executable, "-c", _START, json.dumps(dataclasses.asdict(settings))]
    modules = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PATH": path,
        "PYTHONPATH": os.pathsep.join(modules),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return subprocess.run([*unshare, "sh", "-c", _THROTTLE, rate, *start], env=environment).returncode


def start_from_json(settings: str) -> int:
    return _start(Settings(**json.loads(settings)))


def _start(settings: Settings) -> int:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_run_rank, (settings, f"file://{folder}/store"), settings.ranks)
        except torch.multiprocessing.ProcessExitedException as error:
            print(error, file=sys.stderr)
            return 1
    return 0


def _run_rank(rank: int, settings: Settings, store: str) -> None:
    from bench.block.measure import measure, publish  # only ranks need the compiler

    if settings.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    else:
        torch.set_num_threads(settings.threads)
    backend = "nccl" if settings.device == "cuda" else "gloo"
    dist.init_process_group(backend, store, rank=rank, world_size=settings.ranks)
    try:
        results = measure(settings)
        if rank == 0:
            publish(settings, results)
    finally:
        dist.destroy_process_group()
