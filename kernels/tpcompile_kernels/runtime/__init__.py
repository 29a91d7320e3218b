"""Where a kernel goes: to a GPU, to the interpreter, or only through the compiler."""

import functools

import torch

from tpcompile_kernels.runtime.gpu import Gpu
from tpcompile_kernels.runtime.interpreter import Interpreter
from tpcompile_kernels.runtime.target import A100, B200, CPU, H100, MI300, Runner, Target

__all__ = ["A100", "B200", "CPU", "H100", "MI300", "Gpu", "Interpreter", "Runner", "Target", "runner_for"]


@functools.cache
def runner_for(device: torch.device) -> Runner:
    if device.type == "cuda":
        return Gpu(device)
    if device.type == "cpu":
        return Interpreter()
    raise ValueError(f"the kernels do not run on {device.type} tensors")
