"""Where a kernel goes: to a GPU, to the interpreter, or only through the compiler."""

# ruff: noqa: F401

import functools

import torch

from .gpu import Gpu
from .interpreter import Interpreter
from .target import A100, B200, CPU, H100, MI300, Runner, Target

_INTERPRETER = Interpreter()


def runner_for(device: torch.device) -> Runner:
    if device.type == "cuda":
        return gpu_at(device)
    if device.type == "cpu":
        return _INTERPRETER
    raise ValueError(f"the kernels do not run on {device.type} tensors")


def gpu_at(device: torch.device) -> Gpu:
    """One for each GPU, however the device is spelled, since it holds the tuned tiles."""
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Gpu:
    return Gpu(torch.device("cuda", index))
