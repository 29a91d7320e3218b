"""Replaces parts of the rank's graph with Triton kernels."""

import importlib.util

from torch import fx

from tpcompile.api.report import Note
from tpcompile.compiler.ir.program import Program, is_tensor, value_of


def fuse(program: Program) -> None:
    devices = {value_of(node).device.type for node in program.graph.nodes if is_tensor(node)}
    is_on_cpu = devices in (set(), {"cpu"}, {"cpu", "meta"})  # `shard` reads strides off a meta tensor
    if is_on_cpu and program.options.kernels != "triton":
        return
    if importlib.util.find_spec("triton") is None:
        program.report.declined += [Note("kernels", "Triton is not installed")] * (
            program.options.kernels != "torch"
        )
        return
    from . import run_fusions  # imports Triton

    run_fusions(program)


def choose_carriers(program: Program) -> None:
    if program.kernel_axes:
        from .collectives import carriers

        carriers.choose_carriers(program)


def fuse_collectives(program: Program, half: fx.Graph) -> None:
    if program.kernel_axes:
        from .collectives import run_in_kernels

        run_in_kernels(program, half)
