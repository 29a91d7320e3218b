"""Makes the order of a half binding on Inductor.

Inductor keeps a graph's order, except that fusing two ops moves the later one up, with all that it needs.
Two parts' norms read one weight, so they would fuse, and both parts would be waited for at once. A fence
does nothing, but claims to read what must come before a wait, and to write the tensor that is waited for.

Inductor's own `control_deps` orders ops too, but a graph that has one bypasses Inductor's cache.
"""

import torch
from torch import fx

from ..cost.products import is_heavy_op
from ..ir.node import info
from ..ir.program import Half, arg, is_tensor, is_wait

_library = torch.library.Library("tpcompile", "FRAGMENT")
# Not a `custom_op`, whose wrappers cost several times as much per call.
_library.define("fence(Tensor(a!) later, Tensor[] earlier) -> ()", tags=(torch.Tag.flexible_layout,))
_library.impl("fence", lambda later, earlier: None, "CompositeExplicitAutograd")
FENCE = torch.ops.tpcompile.fence.default


def insert_fence(before: fx.Node, later: fx.Node, earlier: list[fx.Node]) -> None:
    """From `before` on, whatever reads `later` runs after `earlier`."""
    with before.graph.inserting_before(before):
        before.graph.call_function(FENCE, (later, earlier)).meta["val"] = None


def fence_waits(half: Half) -> None:
    in_flight: list[fx.Node] = []
    work: list[fx.Node] = []  # done since the last start or fence
    for node in list(half.graph.nodes):
        if info(node).collective and any(map(is_wait, node.users)):
            in_flight.append(node)
            work = []
        elif is_wait(node) and (start := arg(node, 0)) in in_flight:
            earlier = [*work, *(other for other in in_flight[-1:] if other is not start)]
            in_flight.remove(start)
            if earlier:
                insert_fence(node, start, earlier)
            work = []
        elif in_flight and is_tensor(node) and _is_heavy_result(node):
            work.append(node)


def _is_heavy_result(node: fx.Node) -> bool:
    parents = [parent for parent in node.all_input_nodes[:1] if not is_tensor(parent)]
    return any(map(is_heavy_op, [node, *parents]))
