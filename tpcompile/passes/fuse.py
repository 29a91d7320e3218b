"""Replaces parts of the rank's graph with Triton kernels."""

import importlib.util
from collections.abc import Callable

from .fusions import attention, swiglu
from .fusions.fuser import Fuser
from .program import Program

FUSIONS: tuple[Callable[[Fuser], None], ...] = (attention.fuse, swiglu.fuse)


def fuse(program: Program) -> None:
    if program.options.kernels != "torch":
        fuser = Fuser(program, has_triton=importlib.util.find_spec("triton") is not None)
        for fusion in FUSIONS:
            fusion(fuser)
        if program.report.kernels:
            program.graph.eliminate_dead_code()
