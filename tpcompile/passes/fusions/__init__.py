"""Each fusion finds its pattern, accounts for every argument, or declines.

Every replacement is an equality that holds by itself. So a backward that is not recognised stays as it
was, and is slower but still right.
"""

from collections.abc import Callable
from contextlib import closing

from ...torch_internals import on_real_tensors
from ..program import Program
from . import attention, loss, mlp, norm, qkv, skinny
from .fuser import Fuser
from .matching import drop_idle_views

# The later ones take the projections that the earlier ones leave.
FUSIONS: tuple[Callable[[Fuser], None], ...] = (
    loss.fuse,
    attention.fuse,
    mlp.fuse,
    qkv.fuse,
    skinny.fuse,
    norm.fuse,
)


def run_fusions(program: Program) -> None:
    drop_idle_views(program.graph)
    with closing(Fuser(program, program.graph)) as fuser, on_real_tensors():
        for fusion in FUSIONS:
            program.graph.eliminate_dead_code()
            fusion(fuser)
    program.graph.eliminate_dead_code()
