"""All that the passes know about a node, as one type. It is the only key of ours in `node.meta`."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec

from torch import fx

from tpcompile.api.report import Kernel
from tpcompile.layout import Axis, Layout, Split, Step
from tpcompile.rules import Rule, Strategy

from .parts import TokenChunks
from .plan import PlannedCollective

_KEY = "tpcompile"


class Routing(NamedTuple):
    """Of a move that takes tokens to their experts, or back. It follows the route that a count has made."""

    way: Literal["count", "out", "back"]
    axes: tuple[Axis, ...] = ()  # of a count: those of this hop and of the later ones
    experts: Layout | None = None  # and that of a weight, with the experts in dimension 0
    part: tuple[int, int] = (0, 1)  # and which part of the tokens it counts, of how many
    is_repeated: bool = False  # backward sends these rows again, so that they need not be kept


class Move(NamedTuple):
    """One step from a layout towards another, with its cause in words and the user's line."""

    step: Step
    cause: str
    source: str
    # Along an axis with a role, what travels: a weight or its gradient, or the tokens of an activation.
    cargo: Literal["weight", "tokens"] | None = None
    routing: Routing | None = None

    @property
    def axis(self) -> Axis:
        """Of a step that communicates."""
        assert self.step.axis is not None
        return self.step.axis


class NodeInfo(NamedTuple):
    """Immutable, because FX and the partitioner copy `node.meta` shallowly."""

    # From importing to `localize`.
    is_pinned: bool = False  # a view whose place in memory matters, so that it runs on the full tensor
    is_weight: bool = False  # a replicated parameter, and from `propagate` on, as `OpResult.is_weight`
    shares_memory: bool = False  # with an input or an output
    rounds_partial: bool = False  # a cast that each rank may apply to its part of a sum
    fans_out_partial: bool = False  # each reader may take the partial sum and reduce it later
    head_split: Split | None = None  # of attention that exchanges heads for tokens: how its queries are split
    merged_count: int = 1  # how many of the model's own collectives this one replaces

    # From `propagate` to `localize`.
    rule: Rule | None = None
    strategy: Strategy | None = None  # the layouts in which the op reads and writes
    layout: Layout | None = None  # of the result
    routes: Mapping[Layout, Step] | None = None  # the last step to each layout in which the result is read
    is_resident: bool = False  # a sharded weight, its gradient or a cache, which should not travel
    is_expert_op: bool = False  # of a mixture whose layouts are fixed
    is_private: bool = False  # each rank has rows of its own, sorted by expert or sent to it

    # From `reshard` and `chunk` to `localize`.
    moves: tuple[Move, ...] = ()  # of a `move`: one for each tensor
    part: int | None = None  # which part of the tokens the node computes
    parts: int = 1  # of a `move`: how many parts there are
    chunks: TokenChunks | None = None  # how the result's tokens are cut into parts
    order: int = 0  # of a `move`: its place among the collectives
    repeat_order: int | None = None  # and that of its second run, if backward repeats it

    # From `localize` on.
    shard_of: Layout | None = None  # the layout of which the result is this rank's shard
    collective: PlannedCollective | None = None  # the entry of the plan that the node starts
    repeat: PlannedCollective | None = None  # the entry that backward starts it again as
    kernel: Kernel | None = None  # the fused kernel that the node belongs to
    communicates_inside: bool = False  # a kernel that calls the process group itself

    # Set by observers such as `tpcompile verify`. No pass reads or writes them.
    position: int | None = None  # stays with the copies of a node
    labels: frozenset[Hashable] = frozenset()  # stay with the value, whichever node computes it


_NOTHING = NodeInfo()
_Fields = ParamSpec("_Fields")


def info(node: fx.Node) -> NodeInfo:
    return node.meta.get(_KEY, _NOTHING)


def _setter_for(_: Callable[_Fields, NodeInfo]) -> Callable[Concatenate[fx.Node, _Fields], None]:
    """Borrows the constructor's signature, so that the type checker knows the keywords."""

    def set_fields(node: fx.Node, /, *args: _Fields.args, **fields: _Fields.kwargs) -> None:
        node.meta[_KEY] = info(node)._replace(**fields)  # type: ignore[arg-type]

    return set_fields


set_info = _setter_for(NodeInfo)


def replace_node(old: fx.Node, new: fx.Node, users: Iterable[fx.Node] | None = None) -> None:
    """`new` has the value of `old`, so it takes over its `users` (by default all) and what is known of it."""
    carry_info(old, new)
    for user in list(old.users if users is None else users):
        if user is not new:
            user.replace_input_with(old, new)


def carry_info(old: fx.Node, new: fx.Node) -> None:
    """Copies the fields that describe a value, and not those that describe the op which computes it."""
    known, own = info(old), info(new)
    if known is not _NOTHING:
        set_info(
            new,
            is_weight=own.is_weight or known.is_weight,
            shares_memory=own.shares_memory or known.shares_memory,
            shard_of=own.shard_of or known.shard_of,
            labels=own.labels | known.labels,
        )


def copy_as_local(graph: fx.Graph, node: fx.Node, operand: Callable[[fx.Node], Any]) -> fx.Node:
    """Copies `node` into a rank's graph, where the facts about full tensors no longer hold."""
    copy = graph.node_copy(node, operand)
    copy.meta.pop("tensor_meta", None)
    copy.meta[_KEY] = NodeInfo(position=info(node).position, labels=info(node).labels)
    return copy


def layout_of(node: fx.Node) -> Layout:
    layout = info(node).layout
    assert layout is not None, f"{node.name} has no layout"
    return layout


def strategy_of(node: fx.Node) -> Strategy:
    strategy = info(node).strategy
    assert strategy is not None, f"{node.name} has no strategy"
    return strategy


def move_of(node: fx.Node) -> Move:
    """The first. All moves of one node have the same kind of step, along the same axis."""
    return info(node).moves[0]


def collective_of(node: fx.Node) -> PlannedCollective:
    collective = info(node).collective
    assert collective is not None, f"{node.name} starts no planned collective"
    return collective
