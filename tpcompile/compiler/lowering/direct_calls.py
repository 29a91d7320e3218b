"""Takes the dispatcher out of the calls that Inductor's code makes to our ops."""

from tpcompile.compat import OpOverload
from tpcompile.compat.compilers import lower_as_collective
from tpcompile.experts.routing import ALL_TO_ALL_ROWS, all_to_all_rows

from ..ir.program import Half
from ..overlap.fence import FENCE


def shorten_op_calls(half: Half) -> None:
    from tpcompile.compat.direct_calls import call_by_site, leave_out  # loads Inductor, which is slow

    for op in {node.target for node in half.graph.nodes if isinstance(node.target, OpOverload)}:
        if op is FENCE or op.name() == "tpcompile_kernels::retire":
            leave_out(op)
        elif op is ALL_TO_ALL_ROWS:
            lower_as_collective(op, all_to_all_rows, is_wait=False)
        elif op.namespace == "tpcompile_kernels":
            call_by_site(op, "tpcompile_kernels.runtime.ops", "CALL_SITES")
