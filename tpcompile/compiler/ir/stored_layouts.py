"""The layouts that a reader expects to see on the shards at a graph's boundary."""

from torch import fx

from tpcompile.layout import Layout
from tpcompile.runtime.boundary import FROM_SHARDS, TO_SHARDS

from .node import info, layout_of, strategy_of
from .program import arg, is_view


def stored_layouts(graph: fx.Graph) -> dict[fx.Node, Layout]:
    """To the passes, a shard that comes in or goes out is replicated, since none may shard it further."""
    layouts = {}
    for full in graph.find_nodes(op="call_function", target=FROM_SHARDS):
        shard = arg(full, 0) if info(full).layout is not None else None
        while shard is not None:
            layouts[shard] = layout_of(full)
            shard = arg(shard, 0) if is_view(shard) else None
    for first in graph.find_nodes(op="call_function", target=TO_SHARDS):
        shards = [first] if info(first).strategy is not None else []
        for shard in shards:
            layouts[shard] = strategy_of(first).operands[0]
            shards += filter(is_view, shard.users)
    return layouts
