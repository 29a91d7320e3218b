"""Replaces parts of the rank's graph with Triton kernels."""

import importlib.util

from tpcompile.api.report import Note

from ..ir.program import Half, Program, is_tensor, value_of


def fuse(program: Program) -> None:
    devices = {value_of(node).device.type for node in program.graph.nodes if is_tensor(node)}
    is_on_cpu = devices in (set(), {"cpu"}, {"cpu", "meta"})  # `shard` reads strides off a meta tensor
    if is_on_cpu and program.options.kernels != "triton":
        return
    if importlib.util.find_spec("triton") is None:
        if program.options.kernels != "torch":
            program.result.declined.append(Note("kernels", "Triton is not installed"))
        return
    from .registry import run_fusions  # imports Triton

    run_fusions(program)


def choose_carriers(program: Program) -> None:
    # A kernel waits for its collective at once, so nothing would run beside that of a part.
    if program.kernel_axes and not (program.is_chunked and program.options.transport == "auto"):
        from .collectives import carriers

        carriers.choose_carriers(program)


def fuse_collectives(half: Half) -> None:
    if half.program.result.plan.uses_kernels():
        from .collectives import run_in_kernels

        run_in_kernels(half.program, half.graph)
