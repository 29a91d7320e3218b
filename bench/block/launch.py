"""Starts the ranks, or joins those of torchrun."""

import dataclasses
import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from bench.block.measure import measure, publish
from bench.block.settings import Settings
from bench.launcher import run_or_exit
from tpcompile.tools.local_ranks import RankPlace

# Runs inside the new namespace, whose only device is its own loopback. $0 is the rate.
_THROTTLE = """
ip link set lo mtu 9000 up && tc qdisc add dev lo root tbf rate "$0" burst 256kb latency 200ms && exec "$@"
"""
_START = "import sys; from bench.block.launch import start_from_json; sys.exit(start_from_json(sys.argv[1]))"


def launch(settings: Settings) -> int:
    if settings.link:
        _start_behind_link(settings, settings.link)
    return _join_torchrun(settings) if "RANK" in os.environ else _start(settings)


def _start_behind_link(settings: Settings, rate: str) -> NoReturn:
    """It replaces this process, so that whatever ends the command also ends the ranks."""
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
    os.execvpe("unshare", [*unshare, "sh", "-c", _THROTTLE, rate, *start], environment)


def start_from_json(settings: str) -> int:
    return _start(Settings(**json.loads(settings)))


def _start(settings: Settings) -> int:
    run_or_exit(functools.partial(_run_rank, settings), settings.ranks, settings.device)
    return 0


def _join_torchrun(settings: Settings) -> int:
    if settings.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", os.environ["RANK"])))
    dist.init_process_group("nccl" if settings.device == "cuda" else "gloo")
    _run_rank(settings)
    dist.destroy_process_group()  # not after an error, when it could wait for a collective that never ends
    return 0


def _run_rank(settings: Settings, site: RankPlace | None = None) -> None:
    if settings.device == "cpu":
        torch.set_num_threads(settings.threads)
    results = measure(settings)
    if dist.get_rank() == 0:
        publish(settings, results)
