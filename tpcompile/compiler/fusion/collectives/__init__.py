"""Moves collectives into Triton kernels, with the GEMM or the norm beside them.

Which collectives move depends only on facts that all ranks share. Ranks may then fuse different ops
into the same collective, since the fused and the plain kernels use one protocol.
"""

from contextlib import closing

from torch import fx

from tpcompile.compat import on_real_tensors
from tpcompile.runtime.peer import symmetric
from tpcompile.runtime.peer.connection import is_connected, peers_of
from tpcompile.runtime.peer.contenders import KERNELS
from tpcompile_kernels import collective as kernels

from ...ir.node import collective_of, info
from ...ir.plan import COLLECTIVE_KINDS
from ...ir.program import Program, erase_with_users, is_wait
from ..fuser import Fuser
from . import gather, reduce, scatter
from .chain import Chain, KernelGroup

_LOWERINGS = {"all_reduce": reduce.lower, "all_gather": gather.lower, "reduce_scatter": scatter.lower}


def run_in_kernels(program: Program, half: fx.Graph) -> None:
    with closing(Fuser(program, half)) as fuser, on_real_tensors():
        chain = Chain(fuser)
        for start in [node for node in half.nodes if info(node).collective]:
            planned = collective_of(start)
            if not planned.carrier:
                chain.leave(start)
                continue
            (wait,) = filter(is_wait, start.users)
            chain.catch_up(start)
            if is_connected(planned.group):  # else the first run does this
                peers_of(planned.group)
            ops = kernels if planned.carrier == KERNELS else symmetric
            lower = _LOWERINGS[COLLECTIVE_KINDS[start.target]]
            lower(chain, start, wait, KernelGroup(planned.group, planned.axis.size, ops))
            erase_with_users(start)
        chain.finish()
    half.eliminate_dead_code()
