"""A capture fails if it ends while a collective is in flight, and Inductor ends one wherever it must."""

from torch import fx

from tpcompile.api.report import Note
from tpcompile.compat import OpOverload
from tpcompile.compat.cuda_graphs import captures, is_uncapturable
from tpcompile.experts.routing import ALL_TO_ALL_ROWS
from tpcompile.runtime.mesh import backend_of

from ..ir.node import info
from ..ir.program import is_tensor, named_arguments, starts_collective, value_of
from ..ir.result import CompileResult
from ..ir.source import source_line


def can_overlap(half: fx.Graph, result: CompileResult) -> bool:
    ops = [node for node in half.nodes if node.op == "call_function"] if captures() else []
    is_left_out = any(node.target is ALL_TO_ALL_ROWS for node in ops)
    if is_left_out or not any(starts_collective(node) and not _touches_the_host(node) for node in ops):
        return True
    cuts = (
        node for node in ops if _touches_the_host(node) or is_uncapturable(node) or waits_on_the_host(node)
    )
    if cut := next(cuts, None):
        reason = f"a CUDA graph ends at {cut.target}, so no collective may be left in flight"
        result.declined.append(Note("overlap", reason, source_line(cut)))
    return cut is None


def _touches_the_host(node: fx.Node) -> bool:
    return any(is_tensor(x) and value_of(x).device.type == "cpu" for x in (node, *node.all_input_nodes))


def waits_on_the_host(node: fx.Node) -> bool:
    """Whether it sends GPU memory through gloo, as ranks that share a GPU do."""
    is_inner = info(node).communicates_inside
    is_in_kernel = (planned := info(node).collective) and planned.carrier
    if not (is_inner or (starts_collective(node) and not is_in_kernel)):
        return False
    if not any(is_tensor(x) and value_of(x).is_cuda for x in node.all_input_nodes):
        return False
    return backend_of(named_arguments(node)["group" if is_inner else "group_name"], "cuda") == "gloo"


def ops_on_the_host(half: fx.Graph, result: CompileResult) -> set[OpOverload]:
    """No part of a half with any is captured: gloo's streams would hold on to a CUDA graph's memory."""
    if captures() and (routed := half.find_nodes(op="call_function", target=ALL_TO_ALL_ROWS)):
        reason = "the host reads how many tokens go to each rank's experts"
        result.declined.append(Note("CUDA graphs", reason, source_line(routed[0])))
        return {ALL_TO_ALL_ROWS}
    nodes = [node for node in half.nodes if captures() and waits_on_the_host(node)]
    if nodes:
        reason = f'{nodes[0].target} goes through gloo. Use transport="peer", or a GPU for each rank'
        result.declined.append(Note("CUDA graphs", reason, source_line(nodes[0])))
    return {node.target for node in nodes}
