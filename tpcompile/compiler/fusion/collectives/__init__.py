"""Moves collectives into Triton kernels, with the GEMM or the norm beside them.

Which collectives move depends only on facts that all ranks share. What a rank then fuses into one is its
own affair, since the fused and the plain kernels speak one protocol.
"""

import dataclasses
from contextlib import closing

from torch import fx

from tpcompile.compat import on_real_tensors
from tpcompile.compiler.fusion.fuser import Fuser
from tpcompile.compiler.ir.program import Program, is_wait, named_arguments
from tpcompile.runtime.peer import symmetric
from tpcompile.runtime.peer.connection import is_connected
from tpcompile.runtime.peer.contenders import KERNELS
from tpcompile.runtime.peer.kernel_group import peers_of
from tpcompile_kernels import collective as kernels

from . import gather, reduce, scatter
from .carriers import KINDS
from .chain import Chain, KernelGroup

_LOWERINGS = {"all_reduce": reduce.lower, "all_gather": gather.lower, "reduce_scatter": scatter.lower}


def run_in_kernels(program: Program, half: fx.Graph) -> None:
    report = program.report
    with closing(Fuser(program, half)) as fuser, on_real_tensors():
        chain = Chain(fuser)
        for start in [node for node in half.nodes if "collective" in node.meta]:
            if "carrier" not in start.meta:
                chain.leave(start)
                continue
            (wait,), number = filter(is_wait, start.users), start.meta["collective"]
            chain.catch_up(start)
            if is_connected(group := named_arguments(start)["group_name"]):  # else the first run does this
                peers_of(group)
            ops = kernels if start.meta["carrier"] == KERNELS else symmetric
            _LOWERINGS[KINDS[start.target]](
                chain, start, wait, KernelGroup(group, start.meta["axis"].size, ops)
            )
            fuser.erase(start)
            report.collectives[number] = dataclasses.replace(report.collectives[number], transport="peer")
        chain.finish()
    half.eliminate_dead_code()
