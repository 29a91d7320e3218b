"""Has backward run a forward collective again, so that its result need not be kept.

That goes for gathered weights, for gathered tokens, and for all collectives inside a checkpoint. PyTorch's
partitioner cannot be asked: it decides by a rank's own sizes, and one rank would communicate alone. So
`plan_repeats` decides while all ranks have one graph. `recompute` writes the copies out only after fusion,
which has to see that forward and backward read the same tensors.
"""

import math
from collections.abc import Callable, Iterable

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tpcompile.compat import aten
from tpcompile.experts.routing import ALL_TO_ALL_ROWS

from ..cost.products import is_heavy_op
from ..ir.node import info, move_of, set_info
from ..ir.ops import communicates
from ..ir.program import Program, arg, is_wait, phase_of, restore_order, value_of
from ..ir.transient import can_run_again, is_checkpointed, transient_nodes
from ..ir.turns import Turn, set_order


def plan_repeats(program: Program) -> None:
    """Each repeat goes before the collectives that follow its first reader in backward."""
    nodes = list(program.graph.nodes)
    collectives = [node for node in nodes if communicates(node)]
    gathers = set(filter(_gathers_for_one_use, collectives))

    def is_kept(node: fx.Node) -> bool:
        return communicates(node) and node not in gathers and not is_checkpointed(node)

    transient = transient_nodes(program.graph, gathers, is_kept, is_heavy_op)
    returned = set[fx.Node]()  # the caller keeps these anyway
    needs: dict[fx.Node, tuple[float, int]] = {}  # the next collective's order, and the reader's position
    following = math.inf
    for position, node in reversed(list(enumerate(nodes))):
        if phase_of(node) == "backward" and node.op != "output":
            following = min(following, info(node).order) if communicates(node) else following
            needs[node] = following, position
        elif node in transient:
            is_returned = any(user.op == "output" or user in returned for user in node.users)
            if is_returned and not is_checkpointed(node):
                returned.add(node)
            elif readers := [needs[user] for user in node.users if user in needs]:
                needs[node] = min(readers)
    places: dict[Turn, tuple[float, ...]] = {Turn(node): (info(node).order, math.inf) for node in collectives}
    for node in (node for node in collectives if node in transient and node in needs):
        places[Turn(node, is_repeat=True)] = (*needs[node], info(node).order)
    set_order(sorted(places, key=places.__getitem__))


def _gathers_for_one_use(node: fx.Node) -> bool:
    moves = zip(info(node).moves, value_of(node), strict=True)
    if routing := move_of(node).routing:
        return routing.is_repeated
    return any(
        each.step.kind == "all_gather" and (each.cargo == "weight" or (each.cargo and x.is_floating_point()))
        for each, x in moves
    )


def recompute(program: Program) -> None:
    """Gives backward its own copy of each repeated collective, and of all that is transient around it."""
    graph = program.graph
    starts = {node: repeat for node in graph.nodes if (repeat := info(node).repeat)}
    if not starts:
        return

    def is_kept(node: fx.Node) -> bool:
        start = arg(node, 0) if is_wait(node) else node
        return info(start).collective is not None and start not in starts

    gathers = {start for start, repeat in starts.items() if repeat.kind == "all_gather"}
    transient = transient_nodes(graph, gathers, is_kept, is_heavy_op)
    transient |= {*starts, *(wait for start in starts for wait in start.users)}
    transient |= _behind((start for start, repeat in starts.items() if repeat.is_weight), is_kept)
    transient |= {
        arg(start, 0) for start in starts if start.target is ALL_TO_ALL_ROWS and _sends_copies(start)
    }
    copier, deadlines = _Copier(graph, transient), _deadlines(graph)
    for reader, deadline in reversed(deadlines.items()):
        for node in reader.all_input_nodes:
            # A fused kernel may need the value sooner than the plan expects. It is then kept after all.
            if node in transient and copier.turns[node] < deadline:
                reader.replace_input_with(node, copier.copy(node, reader))
    # Another rank may need a repeat that this one does not.
    for start, repeat in sorted(starts.items(), key=lambda pair: pair[1].number):
        if start not in copier.copies:
            planned = ((x, each) for x in graph.nodes if (each := info(x).collective))
            later = (x for x, each in planned if each.phase == "backward" and each.number > repeat.number)
            copier.copy(next(iter(start.users)), next(later, graph.output_node()))
    restore_order(graph)
    for node in filter(is_checkpointed, graph.nodes):
        if node in transient:
            del node.meta["recompute"]
        elif can_run_again(node):  # or the partitioner would recompute one checkpoint from the one before
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    graph.eliminate_dead_code()


def _sends_copies(start: fx.Node) -> bool:
    """Whether it sends a copy of some tokens, which backward can make again."""
    return arg(start, 0).target in (aten._unsafe_index.Tensor, aten.index.Tensor)


def _behind(starts: Iterable[fx.Node], is_kept: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """What casts and packs weights for a gather. Kept, it would be a second copy of this rank's shards."""
    found, stack = set[fx.Node](), [arg(start, 0) for start in starts]
    while stack:
        if (node := stack.pop()) not in found and can_run_again(node) and not is_kept(node):
            found.add(node)
            stack += node.all_input_nodes
    return found


def _deadlines(graph: fx.Graph) -> dict[fx.Node, float]:
    """For each backward node, last first, the number of the first collective that needs it."""
    deadlines: dict[fx.Node, float] = {}
    for node in reversed(graph.nodes):
        if phase_of(node) == "backward" and node.op != "output":
            own = planned.number if (planned := info(node).collective) else math.inf
            deadlines[node] = min([own, *(deadlines.get(user, math.inf) for user in node.users)])
    return deadlines


class _Copier:
    def __init__(self, graph: fx.Graph, transient: set[fx.Node]) -> None:
        self.graph, self.transient, self.copies = graph, transient, dict[fx.Node, fx.Node]()
        self.turns: dict[fx.Node, int] = {}  # the number of the last repeat that a copy needs
        for node in (node for node in graph.nodes if node in transient):
            own = repeat.number if (repeat := info(node).repeat) else -1
            self.turns[node] = max([own, *(self.turns.get(x, -1) for x in node.all_input_nodes)])

    def copy(self, node: fx.Node, before: fx.Node) -> fx.Node:
        missing, stack = set[fx.Node](), [node]
        while stack:
            if (each := stack.pop()) in self.transient and each not in self.copies and each not in missing:
                missing.add(each)
                stack += each.all_input_nodes
        with self.graph.inserting_before(before):
            for each in sorted(missing):
                new = self.copies[each] = self.graph.node_copy(each, lambda x: self.copies.get(x, x))
                new.meta.pop("recompute", None)
                new.meta["partitioner_tag"] = "must_be_in_backward"
                set_info(new, collective=info(each).repeat, repeat=None)
        return self.copies[node]
