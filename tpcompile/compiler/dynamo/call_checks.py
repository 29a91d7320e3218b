"""The stages that have the ranks compare each call of a graph. `consistency/` does the work."""

from tpcompile.compat.cuda_graphs import captures
from tpcompile.runtime.mesh import with_placeholder_groups

from .compilation import Compilation, Run


def read_call_facts(compilation: Compilation) -> None:
    compilation.checks.read_graph(compilation.module, compilation.options, compilation.mode)


def add_compile_facts(compilation: Compilation, run: Run) -> Run:
    """A stage of its own, since `connect_peers` may compile again inside the checks."""
    with with_placeholder_groups():
        compilation.checks.expect(compilation.result, captures(compilation.settings))
    return run


def check_calls(compilation: Compilation, run: Run) -> Run:
    return compilation.checks.before(run)
