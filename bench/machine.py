"""Describes the hardware and software behind a result, and writes the two to a file."""

import json
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch
import triton

FORMAT_VERSION = 1


def write_results(path: Path, device: str, **results: Any) -> None:
    document = {"version": FORMAT_VERSION, "machine": describe_machine(device), **results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2, default=str) + "\n")


def describe_machine(device: str) -> dict[str, Any]:
    machine: dict[str, Any] = {
        "platform": platform.platform(),
        "cpu_cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "commit": _output_of("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"),
        "gpu": None,
    }
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        machine["gpu"] = {
            "name": gpu.name,
            "capability": f"{gpu.major}.{gpu.minor}",
            "multiprocessors": gpu.multi_processor_count,
            "memory_bytes": gpu.total_memory,
            "l2_bytes": gpu.L2_cache_size,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "driver_and_limits": _output_of(
                "nvidia-smi", "--query-gpu=driver_version,power.limit,clocks.max.sm", "--format=csv,noheader"
            ),
        }
    return machine


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
