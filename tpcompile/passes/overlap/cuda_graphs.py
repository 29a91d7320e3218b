"""A capture fails if it ends while a collective is in flight, and Inductor ends one wherever it must."""

from torch import fx

from ...report import Note, Report
from ...source import source_line
from ...torch_internals.cuda_graphs import captures, is_uncapturable
from ..program import is_tensor, starts_collective, value_of


def can_overlap(half: fx.Graph, report: Report) -> bool:
    ops = [node for node in half.nodes if node.op == "call_function"] if captures() else []
    if not any(starts_collective(node) and not _touches_the_host(node) for node in ops):
        return True
    if cut := next((node for node in ops if _touches_the_host(node) or is_uncapturable(node)), None):
        reason = f"a CUDA graph ends at {cut.target}, so no collective may be left in flight"
        report.declined.append(Note("overlap", reason, source_line(cut)))
    return cut is None


def _touches_the_host(node: fx.Node) -> bool:
    return any(is_tensor(x) and value_of(x).device.type == "cpu" for x in (node, *node.all_input_nodes))
