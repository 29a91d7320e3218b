"""The list of fusions. Importing it imports Triton."""

from collections.abc import Callable
from contextlib import closing

from tpcompile.compat import on_real_tensors
from tpcompile_kernels.workload import Workload

from ..ir.program import Program
from . import attention, banded, blockwise, experts, loss, mlp, norm, qkv, skinny
from .fuser import DryRun, Fuser
from .matching import drop_idle_views

# In order: the later ones take the projections and the attention that the earlier ones leave.
FUSIONS: list[Callable[[Fuser], None]] = [
    loss.fuse,
    attention.fuse,
    blockwise.fuse,
    experts.fuse,
    mlp.fuse,
    qkv.fuse,
    skinny.fuse,
    banded.fuse,
    norm.fuse,
]


def run_fusions(program: Program) -> None:
    def upcoming() -> list[Workload]:
        _run(dry_run := DryRun(program))
        return dry_run.workloads

    drop_idle_views(program.graph)
    _run(Fuser(program, program.graph, upcoming))


def _run(fuser: Fuser) -> None:
    with closing(fuser), on_real_tensors():
        for fusion in [banded.fuse] if fuser.program.options.kernels == "torch" else FUSIONS:
            fuser.graph.eliminate_dead_code()
            fusion(fuser)
    fuser.graph.eliminate_dead_code()
