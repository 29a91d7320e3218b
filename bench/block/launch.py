"""Starts the ranks, or joins those of torchrun."""

import functools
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
_INSIDE = "BENCH_BEHIND_LINK"  # set in the environment of the command that runs in the namespace


def launch(settings: Settings) -> int:
    if settings.link and _INSIDE not in os.environ:
        _restart_behind_link(settings, settings.link)
    if "RANK" in os.environ:
        _join_torchrun(settings)
    else:
        run_or_exit(functools.partial(_run_rank, settings), settings.ranks, settings.device)
    return 0


def _restart_behind_link(settings: Settings, rate: str) -> NoReturn:
    """Replaces this process by the same command in a network namespace, so that signals still reach it."""
    if "RANK" in os.environ or settings.device != "cpu":
        raise SystemExit("bench block: --link starts its own CPU ranks. Run it without torchrun or GPUs.")
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool, path=path)]:
        raise SystemExit(f"bench block: --link needs {' and '.join(missing)}, from util-linux and iproute2.")
    unshare = ["unshare", "--net"] + ["--user", "--map-root-user"] * (os.geteuid() != 0)
    start = [sys.executable, "-m", "bench", *sys.argv[1:]]
    modules = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PATH": path, "PYTHONPATH": os.pathsep.join(modules)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", _INSIDE: "1"}
    os.execvpe("unshare", [*unshare, "sh", "-c", _THROTTLE, rate, *start], environment)


def _join_torchrun(settings: Settings) -> None:
    if settings.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", os.environ["RANK"])))
    dist.init_process_group("nccl" if settings.device == "cuda" else "gloo")
    _run_rank(settings)
    dist.destroy_process_group()  # not after an error, when it could wait for a collective that never ends


def _run_rank(settings: Settings, place: RankPlace | None = None) -> None:
    if settings.device == "cpu":
        torch.set_num_threads(settings.threads)
    results = measure(settings)
    if dist.get_rank() == 0:
        publish(settings, results)
