"""Check each kernel on one GPU, then time it and one rank's block beside the fastest peer."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.gpu.cases import Case, all_cases
from bench.gpu.contest import OURS
from bench.machine import describe_machine
from tpcompile_kernels.tuning.worker import Outcome, Worker

FORMAT_VERSION = 1
SECONDS_PER_CASE = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for gpu.json")
    parser.add_argument("--cpu", action="store_true", help="check small cases in the interpreter; no speeds")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name contains TEXT")
    parser.add_argument(
        "--seconds", type=float, default=450, help="skip the cases left after this time (450)"
    )


def run(arguments: argparse.Namespace) -> int:
    device = "cpu" if arguments.cpu else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("bench gpu: PyTorch sees no CUDA GPU. Pass --cpu to check the benchmark without one.")
    cases = list(all_cases(device))
    chosen = [case for case in cases if arguments.only in case.name]
    if not chosen:
        names = "\n".join(case.name for case in cases)
        sys.exit(f"bench gpu: no case's name contains {arguments.only!r}. The cases are:\n{names}")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"bench gpu: --out must be a folder that can be written: {error}")
    return run_cases(chosen, device, arguments.out / "gpu.json", arguments.seconds)


def run_cases(cases: Sequence[Case], device: str, path: Path, seconds: float) -> int:
    """Rewrites `path` after each case. The exit status is 0 only if every case ran and was right."""
    deadline = time.monotonic() + seconds
    results: list[Outcome] = [
        {"name": case.name, "parameters": case.parameters, "status": "not run"} for case in cases
    ]
    with closing(Worker()) as worker:
        document = {
            "version": FORMAT_VERSION,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "device": device,
            "machine": worker.run(partial(describe_machine, device), SECONDS_PER_CASE),
            "cases": results,
        }
        _write(document, path)
        for case, result in zip(cases, results, strict=True):
            start = time.monotonic()
            if start < deadline:
                result |= worker.run(case.job, min(SECONDS_PER_CASE, deadline - start))
                result["seconds"] = round(time.monotonic() - start, 1)
                _write(document, path)
            print(summary(result), flush=True)
    passed = sum(result["status"] == "ok" for result in results)
    print(f"{passed} of {len(results)} cases ok; results are in {path}")
    return 0 if passed == len(results) else 1


def _write(document: dict[str, Any], path: Path) -> None:
    """A run that is killed leaves the last whole version."""
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")
    partial_path.replace(path)


def summary(result: Outcome) -> str:
    detail = result.get("reason", "")
    if "speedup" in result:
        ours = result["timings"][OURS]
        detail = f"{result['speedup']:5.2f}x {result['best_peer']:<15} {ours['median_us']:9.1f} us"
        if "tflop_per_s" in ours:
            detail += f" {ours['tflop_per_s']:5.0f} TFLOP/s"
    return f"{result['name']:<54} {result['status']:<7} {detail}".rstrip()
