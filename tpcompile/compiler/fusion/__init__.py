"""Each fusion finds its pattern, accounts for every argument, or declines.

Every replacement is an equality that holds by itself. So a backward that is not recognised stays as it
was, and is slower but still right.
"""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import closing

from tpcompile.compat import on_real_tensors
from tpcompile.compiler.ir.program import Program
from tpcompile_kernels.workload import Workload

from . import banded
from .fuser import DryRun, Fuser
from .matching import drop_idle_views

# The later ones take the projections that the earlier ones leave.
FIRST = ("loss", "attention", "mlp", "qkv", "skinny")


def _fusions() -> list[Callable[[Fuser], None]]:
    """The `fuse` of each file in this folder that has one: those in `FIRST`, then the others by name."""
    files = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
    modules = [importlib.import_module(f".{name}", __name__) for name in dict.fromkeys([*FIRST, *files])]
    return [module.fuse for module in modules if hasattr(module, "fuse")]


def run_fusions(program: Program) -> None:
    def upcoming() -> list[Workload]:
        _run(dry_run := DryRun(program))
        return dry_run.workloads

    drop_idle_views(program.graph)
    _run(Fuser(program, program.graph, upcoming))


def _run(fuser: Fuser) -> None:
    with closing(fuser), on_real_tensors():
        for fusion in [banded.fuse] if fuser.program.options.kernels == "torch" else _fusions():
            fuser.graph.eliminate_dead_code()
            fusion(fuser)
    fuser.graph.eliminate_dead_code()
